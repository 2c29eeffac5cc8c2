"""Errors that users read. Each message names the cause and, where there is one, the remedy."""

import difflib
import math
import traceback
from collections.abc import Callable, Iterable
from enum import Enum, auto
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Self

_PACKAGE = str(Path(__file__).parent.parent) + "/"
_ERROR_CHARACTERS = 2_000
_TRACEBACK_CHARACTERS = 20_000
_EXTRAS = {
    "huggingface_hub": "torch",
    "keras": "tensorflow",
    "openvino": "torch",
    "ray": "ray",
    "safetensors": "torch",
    "sentence_transformers": "torch",
    "tensorflow": "tensorflow",
    "tokenizers": "torch",
    "torch": "torch",
    "transformers": "torch",
}


class PipelineError(Exception):
    """The base of every error that ends a command."""

    exit_status = 3
    ends_the_run = True  # If a hook raises it. Otherwise it fails that hook's record.


class UsageError(PipelineError):
    """Wrong flags, config, job or input file."""

    exit_status = 2


class InputError(UsageError):
    """An input file cannot be read as a whole."""


class CannotFinish(PipelineError):
    """Something other than a record keeps the work from finishing."""


class NoAnswer(CannotFinish):
    """A service has not answered a call."""

    ends_the_run = False


class BadQuery(UsageError):
    """A search cannot be made for this text."""

    ends_the_run = False


class StoppedEarly(CannotFinish):
    """The input cannot be worked through, though another might be."""


class JobsInALoop(PipelineError):
    """Jobs wait for each other, or keep giving each other work. Even a running sync ends."""

    exit_status = 2


class BadRecord(Exception):
    """One record cannot go on. The message is complete without a traceback."""


class RetryLater(Exception):
    """Raise this in a hook when a server is busy. No record is blamed: the call is made again,
    after `seconds` if they are given, and fewer calls are made at once."""

    def __init__(self, seconds: float | None = None) -> None:
        is_time = isinstance(seconds, Real) and 0 <= float(seconds) < math.inf
        if seconds is not None and not is_time:
            raise UsageError(f"RetryLater takes a number of seconds or None, not {seconds!r}.")
        super().__init__(seconds)
        self.seconds = None if seconds is None else float(seconds)
        self._cause = ""

    def because(self, cause: str) -> Self:
        self._cause = cause
        return self

    @property
    def cause(self) -> str:
        """It names only the type of a user's error, as that one's text may repeat a key."""
        behind = f", after {type(self.__context__).__name__}" if self.__context__ else ""
        return self._cause or f"a hook raised RetryLater{behind}"


class RecordError(PipelineError):
    """A record failed in `pipeline.map`. `index` counts from 0."""

    exit_status = 1
    ends_the_run = False

    def __init__(self, index: int, stage: str, error: str, traceback: str) -> None:
        super().__init__(index, stage, error, traceback)
        self.index, self.stage, self.error, self.traceback = index, stage, error, traceback

    def __str__(self) -> str:
        return f"record {self.index} failed in {self.stage}: {self.error}\n{self.traceback}".strip()


# In a result's place, where an exception would fail the record: it has yet to be run.
NOT_RUN = Exception("The record was not run.")


class Blame(Enum):
    """What an error from a hook is put down to."""

    RECORD = auto()
    MEMORY = auto()  # A smaller batch may pass.
    OUTAGE = auto()  # The same call may pass later.
    FATAL = auto()  # The work cannot go on.


class Surroundings(NamedTuple):
    """How the errors and warnings of a hook are dealt with, in the place where it runs."""

    blame: Callable[[BaseException], Blame]
    warn: Callable[[str], None]
    # It makes a call again until no outage interrupts it.
    patiently: Callable[[Callable[[], Any]], Any] = lambda call: call()


def describe(error: BaseException) -> str:
    """The error's type and text, of bounded length."""
    if isinstance(error, BadRecord | PipelineError):
        return _storable(str(error)[:_ERROR_CHARACTERS])
    text = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0]
    text = text.strip()[:_ERROR_CHARACTERS]
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        text += f". {install_hint(_EXTRAS[error.name])}"
    return _storable(text)


def gave_up_retrying(reason: str, seconds: float) -> CannotFinish:
    return CannotFinish(
        f"Gave up waiting for {reason}: no call has succeeded for {seconds:g} s. Run again to "
        "resume. limits.retry_seconds sets how long to wait."
    )


def install_hint(extra: str) -> str:
    return f'Install the {extra} extra: pip install ".[{extra}]" in the project\'s folder.'


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not ours, or "" if the message says it all."""
    if isinstance(error, BadRecord):
        return ""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<frozen")):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames or error.__traceback__)
    return _storable("".join(lines)[-_TRACEBACK_CHARACTERS:])


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists them if none is near."""
    choices = list(choices)
    folded = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), folded, n=1):
        return f"Did you mean {folded[near[0]]!r}?"
    return f"Choose from: {', '.join(choices[:30])}." if choices else "There are none."
