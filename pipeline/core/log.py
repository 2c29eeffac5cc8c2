"""What we tell the user while working. It all goes to the `pipeline` logger."""

import contextlib
import logging
import os
import re
import sys

_logger = logging.getLogger("pipeline")
_logger.setLevel(_logger.level or logging.INFO)
# The word that starts a line, and the journal's priority.
_LEVELS = {logging.INFO: ("", 6), logging.WARNING: ("warning: ", 4), logging.ERROR: ("error: ", 3)}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# An unescaped password may hold spaces and @, and a user's name may hold @. Digits alone after
# the colon may be a port.
_URI_PASSWORD = re.compile(
    r"(?i)(mongodb(?:\+srv)?://[^:/\s]*):(?:(?!\d+\b)(?:(?!://).)*@(?:\S*@)?|\S*@)"
)
_URI_SECRET = re.compile(r"(?i)([?&;]\w*(?:password|properties)=)[^&;\s]*")


def hide_passwords(text: str) -> str:
    return _URI_SECRET.sub(r"\1***", _URI_PASSWORD.sub(r"\1:***@", text))


def printable(text: str) -> str:
    """Text that cannot steer a terminal or give a password away."""
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", hide_passwords(text))


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        word, priority = _LEVELS[record.levelno]
        prefix = f"<{priority}>" if _stderr_is_journal() else ""
        lines = "".join(f"{prefix}{line}\n" for line in (word + record.getMessage()).splitlines())
        with contextlib.suppress(OSError):  # A closed pipe or a full disk must not end the work.
            sys.stderr.write(lines)
            sys.stderr.flush()


def to_stderr() -> None:
    """Logs to stderr in our own processes, whatever a job's import does to the root logger."""
    _logger.handlers, _logger.propagate = [_ToStderr()], False


def say(text: str) -> None:
    _log(logging.INFO, text)


def warn(text: str) -> None:
    _log(logging.WARNING, text)


def complain(text: str) -> None:
    _log(logging.ERROR, text)


def _log(level: int, text: str) -> None:
    if _logger.hasHandlers():
        _logger.log(level, printable(text))
    elif _logger.isEnabledFor(level):  # A script that sets up no logging still sees its run.
        _ToStderr().emit(logging.makeLogRecord({"levelno": level, "msg": printable(text)}))


def _stderr_is_journal() -> bool:
    if "JOURNAL_STREAM" not in os.environ:
        return False
    stream = os.fstat(2)
    return os.environ["JOURNAL_STREAM"] == f"{stream.st_dev}:{stream.st_ino}"


def amount(count: int, noun: str) -> str:
    plural = noun + ("es" if noun.endswith(("s", "ch")) else "s")
    return f"{count:,} {noun if count == 1 else plural}"


def size(count: float) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{count:.0f} bytes"


def duration(seconds: float) -> str:
    for unit, scale in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds:.0f} s"
