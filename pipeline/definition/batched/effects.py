"""Notices whether a call leaves something behind, so that it must not be repeated for a check."""

import io
import socket
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from pipeline.definition.batched.readings import is_terminal_output
from pipeline.definition.batched.watch import readings_of

# Of the operating system, and of database drivers that are written in C.
_SYSTEM_CALLS = {"fork_exec", "mkdir", "remove", "rename", "replace", "system", "unlink", "write"}
_DRIVER_CALLS = {"commit", "execute", "executemany"}
_MONGO_READS = {"aggregate", "count_documents", "distinct", "find_one", "next", "to_list"}


def call_and_notice_effects(
    call: Callable[[], Any], function: Any, caller: Any
) -> tuple[Any, bool]:
    """The call's result, and whether it wrote anywhere or changed what `function` names.

    Printing is no effect, and neither is reading from MongoDB. Any other use of a socket is one.
    """
    if sys.getprofile() is not None:  # A profiler holds the hook that would show the writes.
        return call(), True
    changed, has_written = readings_of(function, caller).in_depth(), False

    def notice(frame: FrameType, event: str, called: Any) -> None:
        nonlocal has_written
        if event == "c_call" and not has_written:
            has_written = _writes(called, frame)

    sys.setprofile(notice)
    try:
        result = call()
    finally:
        sys.setprofile(None)
    return result, has_written or bool(changed())


def _writes(called: Any, frame: FrameType) -> bool:
    name, owner = called.__name__, getattr(called, "__self__", None)
    if name in _DRIVER_CALLS:
        return type(owner).__name__.lower() in ("connection", "cursor")
    if name in _SYSTEM_CALLS and called.__module__ in ("posix", "_posixsubprocess"):
        return True
    if not name.startswith(("write", "send")):
        return False
    if isinstance(owner, socket.socket) or type(owner).__name__ == "_SSLSocket":
        return not _is_reading_from_mongo(frame)
    if not isinstance(owner, io.IOBase) or isinstance(owner, io.StringIO | io.BytesIO):
        return False
    return not is_terminal_output(owner)


def _is_reading_from_mongo(frame: FrameType | None) -> bool:
    while frame is not None:
        is_drivers = str(frame.f_globals.get("__name__")).startswith("pymongo.")
        if is_drivers and frame.f_code.co_name in _MONGO_READS:
            return True
        frame = frame.f_back
    return False
