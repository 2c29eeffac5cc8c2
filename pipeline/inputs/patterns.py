"""Which paths of a folder `--files` and `--exclude` pick."""

import re
import unicodedata
from collections.abc import Callable

from wcmatch import glob

from pipeline.core.settings import InputSettings

_SYNTAX = glob.GLOBSTAR | glob.BRACE
_NAS_FOLDERS = "@eaDir", "#recycle"  # Synology's thumbnails, and its recycle bin.
_ALIKE_ENDINGS = [
    ("jpg", "jpeg", "jpe", "jfif", "heic", "heif"),
    ("tif", "tiff"),
    ("md", "markdown"),
    ("htm", "html"),
    ("doc", "docx"),
]


class Pattern:
    """Matches paths that are relative to the input folder, however a system has spelt them."""

    def __init__(self, settings: InputSettings) -> None:
        self.text = text = _composed((settings.files or "").removeprefix("./"))
        self._includes = _matcher([text], _SYNTAX)
        excluded = [_composed(each.removeprefix("./").rstrip("/")) for each in settings.exclude]
        self._excludes = _matcher(excluded, _SYNTAX | glob.DOTGLOB)
        self._has_exclusions = bool(excluded)
        self._shows_hidden = "/." in f"/{text}" or "{." in text or ",." in text

    def matches(self, file: str) -> bool:
        return self._includes(file) and not (self._has_exclusions and self._excludes(file))

    def nearly_matches(self, file: str) -> bool:
        """Whether it would match under another ending for the same kind of file."""
        stem, _, ending = file.rpartition(".")
        alike = next((each for each in _ALIKE_ENDINGS if ending.lower() in each), ())
        is_wanted = any(self._includes(f"{stem}.{other}") for other in alike)
        return is_wanted and not (self._has_exclusions and self._excludes(file))

    def enters(self, folder: str) -> bool:
        name = _composed(folder.rpartition("/")[2])
        if name.startswith(".") and not self._shows_hidden:
            return False
        if name in _NAS_FOLDERS and name not in self.text:
            return False
        is_in_reach = "**" in self.text or folder.count("/") < self.text.count("/")
        return is_in_reach and not (self._has_exclusions and self._excludes(folder))


def _matcher(patterns: list[str], flags: int) -> Callable[[str], bool]:
    """A file's ending matches in any letter case."""
    matches = glob.compile(patterns, flags=flags).match
    words = {word for each in patterns for word in re.findall(r"\w+", each)}

    def matches_however_spelt(path: str) -> bool:
        if matches(path := _composed(path)):
            return True
        stem, dot, ending = path.rpartition(".")
        if not dot or "/" in ending:
            return False
        lower = ending.lower()
        spellings = {lower, *(word for word in words if word.lower() == lower)} - {ending}
        return any(matches(f"{stem}.{each}") for each in spellings)

    return matches_however_spelt


def _composed(name: str) -> str:
    """macOS writes an accent apart from its letter, and most other systems do not."""
    return unicodedata.normalize("NFC", name)
