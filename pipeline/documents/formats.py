"""Names the formats that people keep beside their documents and photos, but that we cannot read."""

import re

_AS_WORD = "Save it as .docx or PDF"
_AS_JPEG = "Export it as JPEG"
_AS_PAGES = "Convert it to PDF for its text, or to PNG for its picture"
_SKIP = "Leave it out with --exclude"
_FETCH = "Fetch the real file"

# How a file starts, what it is then, and the way out.
_BY_CONTENT = [
    (rb"version https://git-lfs", "a Git LFS pointer", f"{_FETCH} with `git lfs pull`"),
    (rb"\0\x05\x16\x07", "a note that macOS keeps about another file", _SKIP),
    (rb"\xd0\xcf\x11\xe0", "an old or an encrypted Office file", f"{_AS_WORD}, with no password"),
    (rb"\{\\rtf", "RTF", _AS_WORD),
    (rb"%!PS", "PostScript", _AS_PAGES),
    (rb"AT&TFORM", "DjVu", _AS_PAGES),
    (rb"%PDF-", "a PDF", "Read it with embed or classify, and --files"),
    (rb"PK\x03\x04.{26}mimetype.{,40}opendocument", "an OpenDocument file", _AS_WORD),
    (rb"PK\x03\x04.{26}mimetype.{,40}epub", "an EPUB book", "Convert it to PDF or HTML"),
    (
        rb"\0.{3}ftyp(hei[cxms]|hev[cx]|m[is]f1)",
        "a HEIC photo",
        "To read those, pip install pillow-heif",
    ),
    (rb"\0.{3}ftypcrx|FUJIFILMCCD-RAW|IIR[OS]\x08|IIU\0", "a camera's raw photo", _AS_JPEG),
    (
        rb"\0.{3}ftypM4[AB]|ID3[\x02-\x04]|OggS\0|fLaC[\0\x80]|RIFF.{4}WAVE",
        "a sound recording",
        "Transcribe it first",
    ),
    (rb"\0.{3}(ftyp(qt|mp4|iso|M4V|3gp)|moov)|\x1aE\xdf\xa3", "a video", _SKIP),
    (rb"\xff\x0a|\0\0\0\x0cJXL ", "a JPEG XL picture", _AS_JPEG),
    (rb"8BPS\0", "a Photoshop picture", _AS_JPEG),
    (rb"\x1f\x8b|7z\xbc\xaf|Rar!\x1a|\xfd7zXZ|\x28\xb5\x2f\xfd", "an archive", "Unpack it first"),
]
_BY_ENDING = [
    ("xlsx xlsm", "an Excel workbook", "Save it as CSV or PDF"),
    ("pptx", "a PowerPoint file", "Save it as PDF"),
    ("pages numbers", "an Apple iWork file", "Export it as PDF"),
    ("gdoc gsheet gslides", "only a link to Google Drive", "Download it as .docx or PDF"),
    ("mht mhtml webarchive", "a web archive", "Save the page as HTML or PDF"),
    ("dng nef nrw cr2 arw pef srw", "a camera's raw photo", _AS_JPEG),
    ("zip", "an archive", "Unpack it first"),
]
_PICTURES = (
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.{,6}[\0-\x08]|RIFF.{4}WEBP|II\*\0|MM\0\*|\0.{3}ftypavi[fs]"
)
SIGNATURE_BYTES = 128


def by_ending(ending: str) -> str:
    """What a file is, and the way out, or "". `ending` is in lower case, without its dot."""
    known = (f"{what}. {way}." for endings, what, way in _BY_ENDING if ending in endings.split())
    return next(known, "")


def by_content(start: bytes) -> str:
    """The same from its first bytes."""
    known = (f"{what}. {way}." for sign, what, way in _BY_CONTENT if re.match(sign, start, re.S))
    return next(known, "")


def is_picture(start: bytes) -> bool:
    return bool(re.match(_PICTURES, start, re.S))
