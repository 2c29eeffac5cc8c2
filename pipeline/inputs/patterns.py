"""Which paths of a folder `--files` and `--exclude` pick."""

from wcmatch import glob

from pipeline.core.settings import InputSettings

_SYNTAX = glob.GLOBSTAR | glob.BRACE
_NAS_FOLDERS = "@eaDir", "#recycle"  # Synology's thumbnails, and its recycle bin.


class Pattern:
    """Matches paths that are relative to the input folder."""

    def __init__(self, settings: InputSettings) -> None:
        self.text = text = (settings.files or "").removeprefix("./")
        self._includes = glob.compile(text, flags=_SYNTAX).match
        excluded = [each.removeprefix("./").rstrip("/") for each in settings.exclude]
        self._excludes = glob.compile(excluded, flags=_SYNTAX | glob.DOTGLOB).match
        self._has_exclusions = bool(excluded)
        self._shows_hidden = "/." in f"/{text}" or "{." in text or ",." in text

    def matches(self, file: str) -> bool:
        return self._includes(file) and not (self._has_exclusions and self._excludes(file))

    def enters(self, folder: str) -> bool:
        name = folder.rpartition("/")[2]
        if name.startswith(".") and not self._shows_hidden:
            return False
        if name in _NAS_FOLDERS and name not in self.text:
            return False
        is_in_reach = "**" in self.text or folder.count("/") < self.text.count("/")
        return is_in_reach and not (self._has_exclusions and self._excludes(folder))
