"""Plays systemd's part for a real daemon: starts it, and listens on its notify socket."""

import contextlib
import socket
import threading
import uuid

from pipeline.service.status import status_of
from pipeline.state.folder import StateFolder
from pipeline.state.ledger import Ledger

# A record with "gate" waits in infer for the file of that name, and one with "needs" fails
# without that file.
JOB = """
    class Results(Job):
        key = "id"
        version = {version}
        factor: int = 1

        def load_model(self, device):
            note("loads")
            {load}
            return {version}

        def infer(self, items):
            for item in items:
                if "gate" in item:
                    note("gates", item["gate"])
                    wait_for_file(item["gate"])
                if "needs" in item and not (HERE / item["needs"]).exists():
                    raise ValueError("it needs " + item["needs"])
            note("inferred", "\\n".join(str(item["id"]) for item in items))
            return [{{"value": self.model * self.factor * item.get("n", 1)}} for item in items]
"""


class Manager:
    def __init__(self, project):
        self.project, self.heard = project, []
        self.write_job()
        project.environment["PIPELINE_DEVICE__USE"] = "cpu"
        self._address = f"pipeline-test-{uuid.uuid4().hex}"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(f"\0{self._address}")
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def write_job(self, version=1, load="pass"):
        self.project.job(JOB.format(version=version, load=load))

    def start(self, *flags, ready=True, command="daemon"):
        self.heard.clear()
        environment = self.project.environment
        environment |= {"NOTIFY_SOCKET": f"@{self._address}", "WATCHDOG_USEC": "2000000"}
        self.daemon = self.project.start(command, *flags)
        del environment["NOTIFY_SOCKET"], environment["WATCHDOG_USEC"]
        if ready:
            self.wait_to_hear("READY=1")
        return self.daemon

    def wait_to_hear(self, start, times=1):
        def heard():
            return sum(line.startswith(start) for line in self.heard) >= times

        self.daemon.wait_until(heard, f"sending {start}")

    def signal(self, number, answer):
        self.heard.clear()
        self.daemon.process.send_signal(number)
        self.wait_to_hear(answer)

    def submit(self, records, *flags):
        self.project.records(records)
        return self.project.cli("submit", "input.jsonl", "--json", *flags).json["id"]

    def run(self, records, *flags, status=0):
        self.project.records(records)
        return self.project.cli("submit", "input.jsonl", "--wait", "--json", *flags, status=status)

    def status(self):
        with contextlib.closing(Ledger(StateFolder(str(self.project.state)))) as ledger:
            return status_of(ledger)

    def states(self):
        return [each["state"] for each in self.status()["submissions"]]

    def wait_for_states(self, *states):
        self.daemon.wait_until(lambda: self.states() == list(states), f"the states {states}")

    def wait_at_gate(self, name):
        self.daemon.wait_until(lambda: name in self.project.notes("gates"), f"reaching {name}")

    def values(self, collection="results"):
        return {each["_id"]: each["value"] for each in self.project.stored(collection)}

    def snapshots(self):
        return list(self.project.state.glob("spool-*/*"))

    def close(self):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._listener.join()
        self._socket.close()

    def _listen(self):
        while message := self._socket.recv(2**16):
            self.heard.extend(message.decode().splitlines())


def gated(count, at, gate="go"):
    return [{"id": n, "gate": gate} if n == at else {"id": n} for n in range(count)]
