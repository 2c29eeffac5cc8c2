"""Notices that files have changed, sooner than the next rescan would."""

import contextlib
import os
import threading
from collections.abc import Callable

_SETTLE_MS = 100  # An editor saves in several steps.
_LONGEST_BURST_MS = 1000


class Watcher:
    """It only gives hints. Where the kernel cannot watch, as on NFS, rescans find the changes."""

    def __init__(
        self, paths: list[str], matters: Callable[[str, bool], bool], wake: Callable[[], None]
    ) -> None:
        """`matters` is given a path that has changed, and whether it was only written to."""
        self.has_changed = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(paths, matters, wake))
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(
        self, paths: list[str], matters: Callable[[str, bool], bool], wake: Callable[[], None]
    ) -> None:
        import watchfiles

        def is_wanted(change: watchfiles.Change, path: str) -> bool:
            named = (path == each or path.startswith(f"{each}/") for each in paths)
            return any(named) and matters(path, change is watchfiles.Change.modified)

        # For a file we watch its folder, since saving may put a new file in its place.
        folders = {each if os.path.isdir(each) else os.path.dirname(each) for each in paths}
        with contextlib.suppress(OSError, RuntimeError):
            for _ in watchfiles.watch(
                *folders,
                watch_filter=is_wanted,
                debounce=_LONGEST_BURST_MS,
                step=_SETTLE_MS,
                stop_event=self._stop,
                recursive=not folders.isdisjoint(paths),
                ignore_permission_denied=True,
            ):
                self.has_changed = True
                wake()
