"""Files that hold no table, whatever they are called, are refused as what they are."""

import re

from pipeline.core.errors import InputError
from pipeline.inputs.records import is_undecodable

_EXPORT = "Export its records as JSON lines, CSV or Parquet."
_AS_TEXT = 'To read its lines, set input.format to "text".'
_DOCUMENTS = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the real file with `git lfs pull`.",
    rb"(?is)(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<(!doctype html|html|head|body|table)[\s>]": (
        f"a web page (HTML), not data. Download the raw file, or save it as CSV. {_AS_TEXT}"
    ),
    rb"<\?xml\s": f"XML, perhaps a server's error. {_EXPORT} {_AS_TEXT}",
    rb"%PDF-\d": f"a PDF document. {_EXPORT}",
}
_UNPACK = "Unpack it first."
_USE_PATHS = "Give records that hold the paths of such files."
_OTHER_TOOLS = {
    b"\xd0\xcf\x11\xe0": "an Excel spreadsheet or an office document. Save it as CSV.",
    b"\x6d\xe2\x99\x81": "mongodump's archive. Dump again without --archive, for .bson files.",
}
_BINARIES = {
    b"ARROW1": ("Arrow (Feather)", _EXPORT),
    b"\xff\xff\xff\xff": ("an Arrow stream", _EXPORT),
    b"Obj\x01": ("Avro", _EXPORT),
    b"ORC": ("ORC", _EXPORT),
    b"SQLite format 3": ("a SQLite database", _EXPORT),
    b"\x89HDF": ("HDF5", _EXPORT),
    b"\x93NUMPY": ("a NumPy array", _EXPORT),
    **{bytes([0x80, protocol]): ("a Python pickle", _EXPORT) for protocol in range(2, 6)},
    b"7z\xbc\xaf": ("a 7z archive", _UNPACK),
    b"Rar!": ("a RAR archive", _UNPACK),
    b"\x04\x22\x4d\x18": ("LZ4", _UNPACK),
    b"\xff\x06\x00\x00sNaPpY": ("Snappy", _UNPACK),
    b"\x89PNG": ("a PNG image", _USE_PATHS),
    b"\xff\xd8\xff": ("a JPEG image", _USE_PATHS),
}
_WIDE_TEXT = re.compile(rb"\xff\xfe|(\0\0)?\xfe\xff|\0?([\t\n\r -~]\0){4}|\0{,3}([ -~]\0{3}){3}")
_CONTROL = re.compile(r"[\0\x02-\x08\x0e-\x1a]")


def refuse_document(start: bytes) -> None:
    start = start[:4096].removeprefix(b"\xef\xbb\xbf").lstrip()
    for pattern, what in _DOCUMENTS.items():
        if re.match(pattern, start):
            raise InputError(f"it is {what}")


def refuse_binary(start: bytes, head: str, encoding: str) -> None:
    """`start` is the file's first bytes, and `head` is the same decoded as text."""
    sample = head[:1024]
    is_noise = is_undecodable(sample) and len(_CONTROL.findall(sample)) > len(sample) / 32
    if head[:64].count("\0") <= 1 and not is_noise:
        return
    if _WIDE_TEXT.match(start):
        raise InputError(
            f"it is not {encoding} text. If it was saved as Unicode or UTF-16, use "
            "--set input.encoding=utf-16."
        )
    for signature, what in _OTHER_TOOLS.items():
        if start.startswith(signature):
            raise InputError(f"it is {what}")
    for signature, (what, remedy) in _BINARIES.items():
        if start.startswith(signature):
            raise InputError(f"it is {what}, a binary format that is not read. {remedy}")
    raise InputError(
        f'it is a binary format, not text. {_EXPORT} If it is BSON, set input.format to "bson".'
    )
