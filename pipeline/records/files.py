"""A file as a record."""

import os
from typing import Any


def stamp_of(found: os.stat_result) -> str:
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"


class FileRecord(dict[str, Any]):
    """It holds `_id`, `path` and `size`. The rest is no field, so it is never stored."""

    content = b""  # A hash of it, which counts toward the fingerprint.
    encoding = "utf-8"
    most_bytes = 0
    file = stamp = ""  # Where it was, and its `stamp_of`, when it was hashed.

    def has_changed(self) -> bool:
        """Since it was hashed, so that its fingerprint may not be of what a hook has read."""
        if not self.stamp:
            return False
        try:
            return stamp_of(os.stat(self.file)) != self.stamp
        except OSError:
            return True
