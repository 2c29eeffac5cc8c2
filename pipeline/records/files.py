"""A file as a record."""

from pathlib import Path
from typing import Any

from pipeline.core.errors import BadRecord
from pipeline.core.log import size


class FileRecord(dict[str, Any]):
    """It holds `_id`, `path` and `size`. The rest is no field, so it is never stored."""

    content = b""  # A hash of it, which counts toward the fingerprint.
    encoding = "utf-8"
    most_bytes = 0

    def text(self, file: Path) -> str:
        if self["size"] > self.most_bytes:
            raise BadRecord(
                f"The file is larger than limits.record_bytes, {size(self.most_bytes)}."
            )
        advice = "Leave it out of --files, or set input.encoding to the file's."
        try:
            text = file.read_text(self.encoding).removeprefix("\ufeff")
        except OSError as error:
            raise BadRecord(f"Cannot read the file: {error.strerror}.") from None
        except UnicodeError:
            raise BadRecord(f"The file is not text in {self.encoding}. {advice}") from None
        if "\0" in text:
            raise BadRecord(f"The file is not text in {self.encoding}: it has NUL bytes. {advice}")
        return text
