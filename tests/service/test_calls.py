"""Calls to a real daemon, over its socket and over TCP."""

import contextlib
import datetime as dt
import http.client
import json
import signal
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import bson
import numpy as np
import pytest

import pipeline
from tests.jobs.tiny import save_embedder, texts
from tests.service.manager import gated
from tests.support.project import ROOT

TOKEN = "hunter2"
VARIED = """
    import ctypes, json
    import numpy as np

    class Results(Job):
        def preprocess(self, record):
            if "parts" in record:
                return ({"n": n} for n in range(record["parts"]))
            return None if "drop" in record else record

        def lookup(self, db, items):
            return [{**item, "known": db.products.count_documents({})} for item in items]

        def infer(self, items):
            for item in items:
                if "raises" in item:
                    raise ValueError("planted")
                if "crashes" in item:
                    ctypes.string_at(0)
                if "hangs" in item:
                    time.sleep(1000)
                if "dollars" in item:
                    item["dollars"] = json.loads(item["dollars"])
                if "odd" in item:
                    item["odd"] = object()
            return [{**item, "vector": np.full(2, 0.5, "f4")} for item in items]

        def write(self, db, documents):
            note("written")
"""


class Tcp:
    def __init__(self, project):
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            self.address = f"127.0.0.1:{placeholder.getsockname()[1]}"
        project.environment["PIPELINE_DAEMON__ADDRESS"] = self.address
        project.environment["PIPELINE_DAEMON__TOKEN"] = TOKEN

    def send(self, body, route="/v1/call", token=TOKEN, method="POST"):
        connection = http.client.HTTPConnection(self.address)
        body = body if isinstance(body, bytes | None) else json.dumps({"records": body})
        connection.request(
            method, route, body, {"Authorization": f"Bearer {token}"} if token else {}
        )
        return connection

    def ask(self, *arguments, **keywords):
        return reply(self.send(*arguments, **keywords))

    def health(self):
        with contextlib.suppress(ConnectionError):
            return self.ask(None, "/health", None, "GET").status


def reply(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        response.json = json.loads(response.read())
    return response


@pytest.fixture
def tcp(project):
    return Tcp(project)


def wait_until_waiting(service, records):
    service.daemon.wait_until(lambda: service.status()["calls"]["waiting"] == records)


def test_a_daemon_on_ray_answers_calls(project, one_node):
    one_node.serve(project)
    project.job(VARIED)
    project.start("daemon").wait_to_say("Ready.")
    assert project.cli("call", stdin='{"n": 1}').lines[0]["vector"] == [0.5, 0.5]


def test_a_call_gives_what_map_would_and_stores_nothing(service, project):
    project.job(VARIED)
    project.db.products.insert_one({})
    service.start("--set", "limits.record_bytes=100000")
    rich = {"at": dt.datetime(2020, 1, 2), "id": bson.ObjectId(), "raw": b"\0", "big": float("inf")}
    with pipeline.connect(state_dir=project.state) as caller:
        assert caller.call(rich) == {**rich, "known": 1, "vector": [0.5, 0.5]}
        dollars = {"a": {"$date": "soon"}, "b": [{"$numberLong": "5"}], "c": '"\\u0024'}
        assert caller.call({"dollars": json.dumps(dollars)})["dollars"] == dollars
        dropped, parts = caller.map([{"drop": 1}, {"parts": 2}])
        assert (dropped, [each["n"] for each in parts]) == (None, [0, 1])
        many = [{"n": n, "text": "x" * 1000} for n in range(700)]
        assert [each["n"] for each in caller.map(many)] == list(range(700))
        for bad, stage, said in [
            ({"raises": 1}, "infer", "line"),
            ({"odd": 1}, "infer", "cannot be sent as JSON"),
            ([1], "input", "must be an object"),
            ({"text": "\ud800"}, "input", "JSON"),
            ({"text": "x" * 200_000}, "input", "limits.record_bytes"),
        ]:
            results = caller.map([{}, bad])
            assert next(results)["known"] == 1
            with pytest.raises(pipeline.RecordError, match=said) as caught:
                next(results)
            assert (caught.value.index, caught.value.stage) == (1, stage)
    called = project.cli("call", stdin='{"n": 1}\n{"raises": 1}\n{"drop": 1}\n', status=1)
    assert [each and sorted(each)[0] for each in called.lines] == ["known", "error", None]
    assert project.notes("written") == project.failures() == project.stored() == []


def test_a_call_that_crashes_or_hangs_a_worker_fails_alone(service, project):
    project.job(VARIED)
    service.start("--set", "limits.call_seconds=2")
    records = [{"n": n} for n in range(20)]
    records[5]["crashes"] = records[12]["hangs"] = True

    def outcome(record):
        try:
            return caller.call(record)["n"]
        except pipeline.RecordError as error:
            return "SIGSEGV" in error.error, "call_seconds" in error.error

    with pipeline.connect(state_dir=project.state) as caller, ThreadPoolExecutor(20) as threads:
        outcomes = list(threads.map(outcome, records))
    assert outcomes == [{5: (True, False), 12: (False, True)}.get(n, n) for n in range(20)]


def test_over_tcp_bad_requests_are_refused_and_nothing_secret_shows(service, project, tcp):
    service.write_job(load="wait_for_file('loaded')")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        metrics = f"127.0.0.1:{placeholder.getsockname()[1]}"
    flags = "--set", "limits.record_bytes=9999", "--set", f"daemon.metrics_address={metrics}"
    daemon = service.start(*flags, ready=False)
    daemon.wait_until(lambda: tcp.health() == 503)
    assert tcp.ask([{"id": 1}]).status == 503
    project.write("loaded", "")
    daemon.wait_until(lambda: tcp.health() == 200)
    assert [tcp.ask([], token=each).status for each in (None, "hunter", "hünter2")] == [401] * 3
    bodies = b"{", b"[]", b'{"records": 1}', b'{"records": ["\xff' + b"[" * 5000, b" " * 10_000
    assert [tcp.ask(body).status for body in bodies] == [400, 400, 400, 400, 413]
    assert tcp.ask(b'{"input": "tea"}', "/v1/embeddings").status == 404
    assert tcp.ask([]).json == {"results": []}
    assert tcp.ask([{"id": 1, "n": 3}, {"id": 2, "needs": "x"}]).json["results"] == [
        {"result": {"value": 3}},
        {"error": {"stage": "infer", "message": "ValueError: it needs x"}},
    ]
    with socket.create_connection(tcp.address.split(":")) as malformed:
        malformed.sendall(f"POST / HTTP/1.1\r\nAuthorization Bearer {TOKEN}\r\n\r\n".encode())
        assert b" 400 " in malformed.recv(100)
    with pytest.raises(pipeline.UsageError, match="401"):
        pipeline.connect(url=f"http://{tcp.address}", token="wrong").call({})
    with pipeline.connect(url=f"http://{tcp.address}", token=TOKEN) as caller:
        assert caller.call({"id": 1}) == {"value": 1}
        [gateway] = daemon.workers("calls")
        daemon.wait_until(lambda: service.status()["calls"]["answered"] == 3)
        shown = project.cli("status").stdout + project.cli("status", "--json").stdout
        assert "Calls: 3 answered" in shown and TOKEN not in shown + daemon.stderr
        assert b"pipeline_calls_answered 3" in urllib.request.urlopen(f"http://{metrics}").read()
        gateway.kill()
        daemon.wait_to_say("replacing the process that answers calls")
        assert caller.call({"id": 1}) == {"value": 1}


def test_tcp_needs_a_token_and_a_caller_needs_a_service(service, project):
    refused = project.cli("daemon", "--set", "daemon.address=127.0.0.1:1", status=2)
    assert "daemon.token" in refused.stderr
    assert "pipeline daemon" in project.cli("call", stdin="{}", status=3).stderr


def test_calls_overtake_bulk_work_and_share_a_batch(service, project, tcp):
    service.start("--set", "device.batch_size=10")
    service.submit(gated(2000, 0))
    service.wait_at_gate("go")
    calls = [tcp.send([{"id": f"call {n}"}]) for n in range(5)]
    wait_until_waiting(service, 5)
    project.write("go", "")
    assert [reply(each).status for each in calls] == [200] * 5
    service.wait_for_states("done")
    places = [at for at, id in enumerate(project.notes("inferred")) if id.startswith("call")]
    assert places == list(range(places[0], places[0] + 5)) and places[0] < 500
    assert len(project.stored()) == 2000


def test_a_full_queue_refuses_and_a_caller_who_leaves_frees_its_place(service, project, tcp):
    service.start()
    first = tcp.send([{"id": "first", "gate": "go"}])
    service.wait_at_gate("go")
    leaver = tcp.send([{"id": "left"}] * 5000)
    wait_until_waiting(service, 5001)
    refused = tcp.ask([{"id": 0}] * 100)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    leaver.close()
    service.daemon.wait_until(lambda: service.status()["calls"]["waiting"] < 200)
    last = tcp.send([{"id": "last"}])
    project.write("go", "")
    assert [reply(each).status for each in (first, last)] == [200, 200]
    assert project.notes("inferred").count("left") < 200
    assert service.status()["calls"]["refused"] == 1


@pytest.mark.parametrize("signals", ["HUP", "TERM", "HUP TERM"])
def test_a_reload_or_a_stop_drops_no_accepted_call(service, project, tcp, signals):
    daemon = service.start()
    calls = [tcp.send([{"id": n, "gate": "go"}]) for n in range(3)]
    service.wait_at_gate("go")
    wait_until_waiting(service, 3)
    if "HUP" in signals:
        service.write_job(version=2, load="wait_for_file('go')")
        daemon.process.send_signal(signal.SIGHUP)
        daemon.wait_until(lambda: len(project.notes("loads")) == 2)
        assert tcp.health() == 503
        calls.append(tcp.send([{"id": 3}]))
        wait_until_waiting(service, 4)
    if "TERM" in signals:
        service.signal(signal.SIGTERM, "STOPPING=1")
        daemon.wait_until(lambda: tcp.health() is None)
    project.write("go", "")
    values = {reply(each).json["results"][0]["result"]["value"] for each in calls}
    assert values == {2 if "HUP" in signals else 1}
    if "TERM" in signals:
        daemon.finish()
        assert not (project.state / "calls.sock").exists()


def test_the_openai_client_gets_the_vectors_that_a_sync_stores(service, project, tcp):
    import openai

    save_embedder(project.folder / "tiny")
    some = ["tea " * 30, *(f"tea {text}" for text in texts(5, 6))]
    project.db.articles.insert_many({"post": {"body": text}} for text in some[1:])
    options = "model=./tiny", "text=post.body", "into=v", "passage_tokens=12"
    flags = [word for option in options for word in ("--option", option)]
    sync = service.start("--from", "articles", "--job", "embed", *flags, command="sync")
    sync.wait_to_say("5 stored")
    stored = [each["v"].as_vector().data for each in project.stored("embed")]

    client = openai.OpenAI(base_url=f"http://{tcp.address}/v1", api_key=TOKEN, max_retries=0)
    for form in ({}, {"encoding_format": "float", "dimensions": 64}):
        answer = client.embeddings.create(model="any", input=some, **form)
        assert [each.index for each in answer.data] == list(range(6))
        assert np.allclose([each.embedding for each in answer.data[1:]], stored, atol=1e-4)
    assert client.embeddings.create(model="any", input=some[0]).usage.prompt_tokens == 32
    for wrong in ({"input": []}, {"input": [[1, 2]]}, {"input": "tea", "dimensions": 3}):
        with pytest.raises(openai.BadRequestError):
            client.embeddings.create(model="any", **wrong)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").embeddings.create(model="any", input="tea")


def test_the_manuals_web_application_works(service, project):
    page = (ROOT / "docs/calls.md").read_text()
    project.write("app.py", page.split("```python\n")[1].split("```")[0])
    project.job("class Echo(Job):\n def preprocess(self, r): return {'embedding': [r['text']]}")
    service.start()
    script = "import app; print(*app.application({'QUERY_STRING': 'q=tea'}, print))"
    assert project.python(script).stdout.endswith("""b'["tea"]'\n""")
