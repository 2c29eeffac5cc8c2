"""The state folder. If its group may write to it, the group gets all that `submit` needs."""

import contextlib
import errno
import os
import shutil
import sqlite3
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from pipeline.core.errors import CannotFinish, UsageError
from pipeline.host.ownership import hand_over

_UMASK_LOCK = threading.Lock()
_OURS = "ledger.", "spool-", "mongo", "running", "scratch", "doorbells", "hashes-", "calls.lock"


class StateFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError(0, "Permission denied")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise _disk_full(path) from None
            raise UsageError(
                f"Cannot use the state folder {path}: {error.strerror}. Join the group that owns "
                "it, or choose another with --state-dir."
            ) from None
        self._stat = self.path.stat()
        self._shared = bool(self._stat.st_mode & stat.S_IWGRP)
        self._reclaim()

    def folder(self, name: str) -> Path:
        path = self.path / name
        return self.create(path, lambda: path.mkdir(0o770))

    def file(self, path: Path, fifo: bool = False) -> Path:
        """Create the file if it is missing."""
        if fifo:
            return self.create(path, lambda: os.mkfifo(path, 0o660))
        return self.create(path, lambda: path.touch(0o660, exist_ok=False))

    def is_full(self) -> bool:
        return shutil.disk_usage(self.path).free < 2**20

    def _reclaim(self) -> None:
        """Fix the owner and the mode of files made by root, or before the folder was shared."""
        for entry in os.scandir(self.path):
            with contextlib.suppress(FileNotFoundError):
                found, path = entry.stat(follow_symlinks=False), Path(entry.path)
                if not entry.name.startswith(_OURS) or entry.is_symlink():
                    continue
                if found.st_uid == 0 and self._stat.st_uid != 0:
                    if os.geteuid() != 0 and not os.access(path, os.R_OK | os.W_OK):
                        raise UsageError(
                            f"{path} belongs to root. Run `sudo pipeline status --state-dir "
                            f"{self.path}` once, which hands it to the folder's owner."
                        )
                    if entry.is_dir():
                        hand_over(path, self._stat)
                    elif found.st_nlink == 1:
                        self._hand_over(path)
                private = not found.st_mode & stat.S_IWGRP and entry.name != "mongo"
                if self._shared and private and os.geteuid() in (0, found.st_uid):
                    path.chmod(0o770 if entry.is_dir() else 0o660)

    def create(self, path: Path, create: Callable[[], None]) -> Path:
        """Call `create` if the path is missing, and give it the folder's owner and sharing."""
        if not os.path.lexists(path):
            with contextlib.suppress(FileExistsError), _UMASK_LOCK:
                # A chmod afterwards would be too late for another user's submit in between.
                before = os.umask(0o007 if self._shared else 0o077)
                try:
                    create()
                finally:
                    os.umask(before)
                self._hand_over(path)
        return path

    def _hand_over(self, path: Path) -> None:
        """Let the folder's owner use a file that root or a member of the group has made."""
        if os.geteuid() == 0:
            os.chown(path, self._stat.st_uid, self._stat.st_gid, follow_symlinks=False)
        elif self._shared and path.stat().st_gid != self._stat.st_gid:
            with contextlib.suppress(PermissionError):
                os.chown(path, -1, self._stat.st_gid)


@contextlib.contextmanager
def explaining_disks(state_dir: str) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        code = getattr(error, "errno", None) or getattr(error, "sqlite_errorname", "")
        if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, "SQLITE_FULL", "SQLITE_IOERR_SHMSIZE"):
            raise _disk_full(state_dir) from None
        if isinstance(error, sqlite3.Error):
            raise CannotFinish(f"Cannot use the ledger in {state_dir}: {error}.") from None
        if isinstance(error, PermissionError) and str(error.filename).startswith(state_dir):
            raise UsageError(f"Permission denied: {error.filename}. Run as its owner.") from None
        raise


def _disk_full(state_dir: str) -> CannotFinish:
    return CannotFinish(
        f"The disk under {state_dir} is full. Free some space and run the command again."
    )


def refuse_newer_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise CannotFinish(
            f"{path} is in format {found}, and this release knows only format {known}. "
            "Upgrade pipeline."
        )


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A short name for the path, as a socket's name may have only 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
