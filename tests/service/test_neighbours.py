"""A lone call is answered beside callers that are idle, slow or huge, and every call ends."""

import gzip
import json
import socket

import pytest

import pipeline
from tests.service.test_calls import TOKEN, VARIED, Tcp, reply

LARGE = """
    class Results(Job):
        def preprocess(self, record):
            if "ask" in record:
                import pipeline
                return pipeline.connect(state_dir=record["ask"]).call({})
            if "gate" in record:
                note("gates", record["gate"])
                wait_for_file(record["gate"])
            return {"text": "x" * record.get("reply", 0)}
"""


def begun(tcp, length, sent, more=""):
    connection = socket.create_connection(tcp.address.split(":"))
    head = f"POST /v1/call HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n{more}"
    connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + sent)
    return connection


def test_a_lone_call_is_answered_beside_each_bad_neighbour(service, project):
    project.job(LARGE)
    tcp, project.prefix = Tcp(project), ["prlimit", "--nofile=256"]
    daemon = service.start("--set", f"limits.record_bytes={2**28}")
    caller = pipeline.connect(state_dir=project.state, timeout=60)

    idle = [socket.create_connection(tcp.address.split(":")) for _ in range(300)]
    for each in idle[::2]:
        each.sendall(b"POST /v1/call HTTP/1.1\r\nHost:")
    assert caller.call({}) == {"text": ""} and tcp.health() == 200
    assert idle[1].recv(1) == b"" and "Traceback" not in daemon.stderr

    unread = tcp.send([{"reply": 2**24}] * 9)
    assert unread.sock.recv(1, socket.MSG_PEEK)
    assert tcp.ask([{}]).status == 200
    unread.close()

    stalled = begun(tcp, 2**28, b" " * (2**27 + 2**24))  # Its own bytes do not count against it.
    assert tcp.ask([{}]).status == 200 and tcp.ask([{"text": "x" * 10**5}]).status == 429
    stalled.close()

    [gateway] = daemon.workers("calls")
    bomb = gzip.compress(b'{"records":[' + b"0," * 20_000_000 + b"0]}", 1)
    assert b" 413 " in begun(tcp, len(bomb), bomb, "Content-Encoding: gzip\r\n").recv(100)
    with open(f"/proc/{gateway.pid}/status") as status:
        peak = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak < 700 * 1024
    assert idle[-1].recv(1) == b""  # It has had its time.


def test_a_call_outlives_the_gateway_and_another_services_error_fails_one_record(service, project):
    project.job(LARGE)
    daemon = service.start()
    with pytest.raises(pipeline.RecordError, match="No service answers"):
        pipeline.connect(state_dir=project.state).call({"ask": str(project.folder)})
    with pytest.raises(pipeline.CannotFinish, match=r"no answer in 0\.2 s"):
        pipeline.connect(state_dir=project.state, timeout=0.2).call({"gate": "never"})
    call = project.start("call", stdin=json.dumps({"gate": "go"}))
    service.wait_at_gate("go")
    daemon.workers("calls")[0].kill()
    daemon.wait_to_say("replacing the process that answers calls")
    project.write("go", "")
    assert call.finish().json == {"text": ""}


def test_in_an_outage_a_call_that_needs_mongodb_is_refused(service, project, own_server):
    project.job(VARIED)
    tcp = Tcp(project)
    daemon = service.start()
    own_server.kill()
    refused = reply(tcp.send([{"n": 1}]))
    assert refused.status == tcp.health() == 503 and "MongoDB" in refused.json["error"]["message"]
    own_server.start()
    daemon.wait_until(lambda: tcp.health() == 200)
    assert tcp.ask([{"n": 1}]).json["results"][0]["result"]["n"] == 1
