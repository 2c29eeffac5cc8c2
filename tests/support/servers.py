"""A real mongod that a test may kill, freeze and restart."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

from pymongo import MongoClient

from pipeline.mongo.private.install import ENVIRONMENT, find_mongod
from tests.support.waiting import wait_for


class Mongod:
    """Listens on a Unix socket, which reaches into namespaces, or with `tcp` on loopback."""

    def __init__(self, *arguments, tcp=False):
        self.folder = Path(tempfile.mkdtemp(prefix="mongod-"))
        if tcp:
            with socket.create_server(("127.0.0.1", 0)) as placeholder:
                self._address = placeholder.getsockname()
            self.host = f"127.0.0.1:{self._address[1]}"
            listen = "--bind_ip", "127.0.0.1", "--port", str(self._address[1])
        else:
            self._address = str(self.folder / "m.sock")
            self.host = quote(self._address, safe="")
            listen = "--bind_ip", self._address
        self._command = [
            *(find_mongod(), "--dbpath", self.folder, "--nounixsocket", "--quiet", *listen),
            *("--wiredTigerCacheSizeGB", "0.25", *arguments),
            *("--setParameter", "diagnosticDataCollectionEnabled=false"),
        ]
        self.uri = f"mongodb://{self.host}"
        self.start()
        self.client = MongoClient(
            self.uri, directConnection=True, uuidRepresentation="standard", heartbeatFrequencyMS=500
        )

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, env=os.environ | ENVIRONMENT
            )
        wait_for(self._listens, "mongod to start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()
        shutil.rmtree(self.folder)

    def _listens(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-2000:]
        family = socket.AF_UNIX if isinstance(self._address, str) else socket.AF_INET
        with socket.socket(family) as probe:
            return probe.connect_ex(self._address) == 0


class ReplicaSet:
    def __init__(self, size, *arguments):
        self.members = [Mongod("--replSet", "set", *arguments, tcp=True) for _ in range(size)]
        listed = [{"_id": n, "host": member.host} for n, member in enumerate(self.members)]
        settings = {"electionTimeoutMillis": 2000, "heartbeatIntervalMillis": 200}
        config = {"_id": "set", "members": listed, "settings": settings}
        self.members[0].client.admin.command("replSetInitiate", config)
        self.uri = f"mongodb://{','.join(each.host for each in self.members)}/?replicaSet=set"
        self.client = MongoClient(
            self.uri,
            serverSelectionTimeoutMS=120_000,
            heartbeatFrequencyMS=500,
            uuidRepresentation="standard",
        )
        self.client.admin.command("ping")

    def kill(self):
        """The primary."""
        host = self.client.admin.command("hello")["primary"]
        self._dead = next(each for each in self.members if each.host == host)
        self._dead.kill()

    def start(self):
        self._dead.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        for member in self.members:
            member.__exit__()
