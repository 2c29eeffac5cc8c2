"""The private server, as the commands that use it see it.

Each holds a shared lock. A keeper process runs mongod until it can take that lock for itself, so
the server lives exactly as long as its last user, however that one ends.
"""

import contextlib
import hashlib
import json
import os
import socket
import stat
import subprocess
import time
from pathlib import Path
from urllib.parse import quote

from pipeline.core import log
from pipeline.core.errors import CannotFinish
from pipeline.host.locks import Lock, is_held
from pipeline.host.ownership import as_owner_of, hand_over
from pipeline.host.processes import python_command
from pipeline.mongo.private.install import ENVIRONMENT, SERIES, find_mongod

FORMAT = 1
USERS_LOCK, KEEPER_LOCK, PROBLEM = "users.lock", "keeper.lock", "problem.txt"
_LONGEST_SOCKET_PATH = 100


class PrivateServer:
    def __init__(self, state_dir: Path) -> None:
        self.folder = state_dir.resolve() / "mongo"
        self._as_owner, owner = as_owner_of(state_dir), state_dir.stat()
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._socket = _socket_path(self.folder, owner)
        self.uri = f"mongodb://{quote(str(self._socket), safe='')}"
        self._keeper: subprocess.Popen[bytes] | None = None
        self._users = Lock(self.folder / USERS_LOCK)
        try:
            self._users.acquire(shared=True, wait=True)
            self._check_format()
            self._mongod = find_mongod()
            (self.folder / PROBLEM).unlink(missing_ok=True)
            (self.folder / KEEPER_LOCK).touch(0o600)
            hand_over(self.folder, owner)
            self.tend()
        except BaseException:
            self._users.close()
            raise

    def tend(self) -> None:
        """Starts a keeper if there is none. Raises if the last one gave up."""
        if self._keeper and self._keeper.poll() is None:
            return
        with contextlib.closing(Lock(self.folder / KEEPER_LOCK)) as lock:
            if not lock.acquire():
                return
            gave_up = self._keeper is not None and self._keeper.returncode > 0
            if gave_up or (self.folder / PROBLEM).exists():
                raise CannotFinish(self._problem())
            keeper = python_command(
                "pipeline.mongo.private.keeper", self._mongod, self.folder, self._socket
            )
            self._keeper = subprocess.Popen(
                self._as_owner + keeper,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock.descriptor],
                env=os.environ | ENVIRONMENT,
                cwd="/",
                process_group=0,
            )

    def is_up(self) -> bool:
        self.tend()
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(str(self._socket)) == 0

    def wait_until_up(self) -> None:
        started = said = time.monotonic()
        while not self.is_up():
            time.sleep(0.01)
            if time.monotonic() - said > 10:
                said = time.monotonic()
                log.say(f"Waiting for the private MongoDB to start ({said - started:.0f} s).")

    def close(self) -> None:
        self._users.close()
        deadline = time.monotonic() + 30
        while is_held(self.folder / KEEPER_LOCK) and time.monotonic() < deadline:
            if is_held(self.folder / USERS_LOCK, shared_only=True):
                return
            time.sleep(0.005)
        if self._keeper:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._keeper.wait(1)

    def _problem(self) -> str:
        file = self.folder / PROBLEM
        detail = file.read_text() if file.exists() else ""
        room = os.statvfs(self.folder)
        if "No space left" in detail or room.f_bavail * room.f_frsize < 128 * 2**20:
            return (
                f"The disk under the private MongoDB, {self.folder}, is full. "
                "Free some space and run again to resume."
            )
        return (
            f"The private MongoDB keeps stopping: {detail} Its log is {self.folder}/mongod.log. "
            "To use another server, pass --uri."
        )

    def _check_format(self) -> None:
        file = self.folder / "format.json"
        if not file.exists():
            draft = file.with_suffix(f".{os.getpid()}")
            with draft.open("w") as stream:
                json.dump({"format": FORMAT, "series": SERIES}, stream)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
        found = json.loads(file.read_text())
        if found["format"] > FORMAT or found["series"] != SERIES:
            raise CannotFinish(
                f"{self.folder} is in format {found['format']}, for MongoDB {found['series']}. "
                f"This release knows format {FORMAT} and MongoDB {SERIES}. Upgrade pipeline."
            )


def _socket_path(folder: Path, owner: os.stat_result) -> Path:
    path = folder / "m.sock"
    # mongod splits its address at commas, and the driver mangles some other characters.
    plain = all(each.isascii() and (each.isalnum() or each in "/._-") for each in str(path))
    if plain and len(str(path)) <= _LONGEST_SOCKET_PATH:
        return path
    uid = owner.st_uid or os.getuid()
    home = Path(f"/tmp/pipeline-{uid}")
    with contextlib.suppress(FileExistsError):
        home.mkdir(mode=0o700)
        hand_over(home, owner)
    found = home.lstat()
    if found.st_uid != uid or stat.S_IMODE(found.st_mode) & 0o077:
        raise CannotFinish(f"{home} is open to other users. Remove it, or shorten state_dir.")
    return home / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.sock"
