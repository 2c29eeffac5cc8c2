"""Keeps a service's folder usable after root, or a member of its group, has worked in it."""

import os
import shutil
from pathlib import Path

from pipeline.core.errors import UsageError


def hand_over(folder: Path, owner: os.stat_result) -> None:
    """As root, give the folder and all that root has left in it to that owner."""
    if os.geteuid() != 0 or owner.st_uid == 0:
        return
    for _, _, names, descriptor in os.fwalk(folder):  # It follows no link out of the folder.
        for name in (".", *names):
            try:
                found = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                if found.st_uid == 0 and (name == "." or found.st_nlink == 1):
                    ids = owner.st_uid, owner.st_gid
                    os.chown(name, *ids, dir_fd=descriptor, follow_symlinks=False)
            except FileNotFoundError:
                continue


def as_owner_of(folder: Path) -> list[str]:
    """The words that run a command as the folder's owner."""
    owner = folder.stat()
    if os.geteuid() == owner.st_uid or owner.st_uid == 0:
        return []
    if os.geteuid() != 0 or not (setpriv := shutil.which("setpriv")):
        raise UsageError(
            f"Only the owner of {folder} may start its private MongoDB. Start the service, or "
            f"run this as that user: sudo -u '#{owner.st_uid}' pipeline ..."
        )
    # These capabilities let the owner read our Python and our mongod, wherever root keeps them.
    reading = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
    return [
        setpriv,
        f"--reuid={owner.st_uid}",
        f"--regid={owner.st_gid}",
        "--clear-groups",
        *reading,
    ]
