"""The built-in job `prompt`."""

import asyncio
import json
import signal

import pytest
from aiohttp import web

import pipeline
from pipeline.core.errors import UsageError
from pipeline.jobs.prompt.job import Prompt
from pipeline.jobs.prompt.template import PromptTemplate
from tests.remote.server import completion, error, until

SCHEMA = {
    "type": "object",
    "properties": {"team": {"enum": ["sales", "billing"]}},
    "required": ["team"],
}
KEY = "sk-very-secret-key"


def texts(count):
    return [{"id": n, "text": f"text {n}"} for n in range(count)]


def test_a_template_takes_values_as_text_and_never_as_a_template():
    record = {"a": "{b} {{ %s", "b": {"é": [1, None]}, "c.d": None}
    assert PromptTemplate("prompt", "{{x}} {a}|{b}|{ c.d }").filled(record.get) == (
        '{x} {b} {{ %s|{"é": [1, null]}|'
    )
    with pytest.raises(UsageError, match=r"Write \{\{ and \}\}"):
        PromptTemplate("prompt", 'Answer as {"team": "x"}')


def test_answers_are_stored_and_nothing_is_paid_for_twice(project, server):
    project.records([*texts(30), {"id": 30, "text": "text 0"}])
    first = project.run(*server.flags("Say {text}", system="Be brief."), "--key", "id")
    assert first.counts == {"stored": 31} and first.json["reused"] == 1
    assert first.json["tokens"] == {"input": 90, "output": 60}
    assert project.stored("prompt")[30] == {
        "_id": 30,
        "id": 30,
        "text": "text 0",
        "answer": "SAY TEXT 0",
    }
    assert server.requests[0]["model"] == "small" and server.requests[0]["temperature"] == 0
    assert server.requests[0]["messages"][0] == {"role": "system", "content": "Be brief."}

    # Neither the address nor naming the same model is a change, and no server is needed to see so.
    moved = server.flags("Say {text}", system="Be brief.", url="http://127.0.0.1:1/v1")
    assert project.run(*moved, "--key", "id").counts == {"unchanged": 31}
    again = project.run(*moved, "--option", "model=small", "--key", "id")
    assert again.counts == {"unchanged": 31} and again.json["tokens"] == {"input": 0, "output": 0}
    assert len(server.requests) == 30

    server.models = ["large"]
    changed = project.run(*server.flags("Say {text}", system="Be brief."), "--key", "id")
    assert changed.counts == {"stored": 31} and len(server.requests) == 60


def test_each_bad_answer_fails_its_record_alone_and_by_name(project, server):
    bad = {
        "cut": (lambda: completion('{"team": "sa', "length"), "cut off"),
        "refusal": (lambda: completion(None, refusal="I will not."), "refused: I will not."),
        "filtered": (lambda: completion("", "content_filter"), "content filter"),
        "long": (lambda: error(400, "Too many.", "context_length_exceeded"), "too long"),
        "prose": (lambda: completion("Sales, I think."), "not JSON"),
        "other": (lambda: completion('{"team": "legal"}'), "breaks the schema at $.team"),
        "odd": (lambda: error(400, "Strange bytes."), "refused the prompt: Strange bytes"),
        "crash": (lambda: error(500, "Out of range."), "fails on this prompt: Out of range"),
        "none": (lambda: web.json_response({"choices": []}), "cannot be read"),
        "empty": (lambda: completion(" "), "empty"),
    }
    server.answer = lambda text: (
        bad[text][0]() if text in bad else '```json\n{"team": "sales"}\n```'
    )
    project.write("team.json", json.dumps(SCHEMA))
    project.records([*texts(191), *({"id": name, "text": name} for name in bad), {"id": "bare"}])
    flags = *server.flags(schema="team.json", into="triage"), "--key", "id"
    assert project.run(*flags, status=1).counts == {"stored": 191, "failed": 11}
    errors = {each["key"]: each["error"] for each in project.failures()}
    assert "no field 'text'" in errors.pop("bare")
    assert [name for name, (_, words) in bad.items() if words not in errors[name]] == []
    assert sorted(set(server.answered) - {"Say OK."}) == sorted(x["text"] for x in texts(191))
    assert len(server.answered) - server.answered.count("Say OK.") == 191
    assert project.stored("prompt")[0]["triage"] == {"team": "sales"}
    assert server.requests[0]["response_format"]["json_schema"]["schema"] == SCHEMA
    assert '"billing"' in server.requests[0]["messages"][0]["content"]

    server.answer = lambda text: '{"team": "billing"}'
    assert project.cli("retry", "--json", status=1).counts == {"stored": 10, "failed": 1}
    project.write("team.json", json.dumps(SCHEMA, indent=2))
    assert project.run(*flags, status=1).counts == {"unchanged": 201, "failed": 1}
    project.write("team.json", json.dumps(SCHEMA | {"title": "Team"}))
    assert project.run(*flags, status=1).counts == {"stored": 201, "failed": 1}


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (lambda: error(401, f"Wrong key {KEY}."), "Check OPENAI_API_KEY"),
        (lambda: error(404, "No such model."), "Check the options url and model"),
        (lambda: error(429, "Pay up.", "insufficient_quota"), "Add credit"),
        (lambda: error(400, "Invalid schema."), "It refuses any prompt"),
        (lambda: error(400, "max_tokens is too large."), "It refuses any prompt"),
        (lambda: error(400, "Your credit balance is too low."), "Add credit"),
        (lambda: web.Response(status=307, headers={"Location": "/v1/elsewhere"}), "never followed"),
        (lambda: web.Response(text="<html>"), "does not answer as OpenAI's chat API does"),
    ],
    ids=["key", "model", "credit", "schema", "length", "balance", "redirect", "page"],
)
def test_a_fault_of_the_options_stops_the_run_and_blames_no_record(
    project, server, response, words
):
    project.environment["OPENAI_API_KEY"] = KEY
    server.answer = lambda text: response()
    project.records(texts(300))
    run = project.run(*server.flags(), status=3)
    assert words in run.stderr and project.failures() == []
    assert server.keys == {f"Bearer {KEY}"} and len(server.requests) < 40
    kept = [file.read_bytes() for file in project.folder.rglob("*") if file.is_file()]
    kept += [
        repr(project.db[x].find().to_list()).encode() for x in project.db.list_collection_names()
    ]
    assert not any(KEY.encode() in each for each in kept)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"url": ""}, "needs the options url and prompt"),
        ({"url": "localhost:8000"}, "must be like http"),
        ({"url": "http://me:secret@localhost/v1"}, "with no password"),
        ({"url": "http://127.0.0.1:1/v1"}, "Nothing answers at"),
        ({"prompt": "Hello"}, "names no field"),
        ({"into": "text"}, "that field is in use"),
        ({"schema": "absent.json"}, "Cannot read the schema"),
        ({"schema": '{"type": "thing"}'}, "no JSON Schema"),
        ({"schema": '{"$ref": "http://127.0.0.1:1/s.json"}'}, "Put that in its \\$defs"),
    ],
)
def test_wrong_options_are_named(home, server, options, words):
    server.answer = lambda text: "{}"
    job = Prompt(**{"url": server.url, "prompt": "{text}", **options})
    with pytest.raises(pipeline.PipelineError, match=words) as caught:
        list(pipeline.map(job, texts(1), inline=True))
    assert not isinstance(caught.value, pipeline.RecordError) and "secret" not in str(caught.value)


def test_the_request_follows_the_options_and_the_server(home, server, monkeypatch):
    def answer(text):
        if "max_tokens" in server.requests[-1]:
            return error(400, "Use max_completion_tokens instead.")
        return text

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(home))
    (home / "api-key").write_text(f"{KEY}\n")
    server.answer, server.models = answer, ["a", "b"]
    options = {"url": server.url, "prompt": "{a.b}", "keep": [], "max_tokens": 9}
    with pytest.raises(UsageError, match="has: a, b"):
        list(pipeline.map(Prompt(**options), [{"a": {"b": 1}}], inline=True))
    job = Prompt(**options, model="b", temperature="none")
    assert list(pipeline.map(job, [{"a": {"b": 1}}], inline=True)) == [{"answer": "1"}]
    assert server.requests[-1] == {
        "model": "b",
        "max_completion_tokens": 9,
        "messages": [{"role": "user", "content": "1"}],
    }
    assert server.keys == {f"Bearer {KEY}"}


def test_a_slow_call_holds_up_no_other_and_a_kill_costs_only_the_calls_in_flight(project, server):
    is_open = False

    async def answer(text):
        if text.endswith("00"):
            await until(lambda: is_open)
        return text

    server.answer = answer
    project.records(texts(400))
    run = project.start_run(*server.flags(), "--key", "id")
    run.wait_until(lambda: project.db.prompt.count_documents({}) == 397)
    run.workers("infer")[0].kill()
    run.wait_until(lambda: len(server.requests) == 403)
    run.process.kill()
    run.finish(None)
    is_open = True
    assert project.run(*server.flags(), "--key", "id").counts == {"stored": 3, "unchanged": 397}
    assert len(server.requests) == 406
    assert all(each["answer"] == each["text"] for each in project.stored("prompt"))


def test_a_prompt_that_is_always_refused_holds_up_no_other(project, server):
    server.answer = lambda text: error(429, "Too many tokens.") if text == "text 3" else text
    project.records(texts(600))
    run = project.start_run(*server.flags())
    run.wait_until(lambda: project.db.prompt.count_documents({}) == 599)
    assert len(server.requests) < 620
    server.models = []  # A worker that replaces another does not depend on the server being well.
    run.workers("infer")[0].kill()
    server.answer = str.upper
    assert run.finish().counts == {"stored": 600}


def test_slow_calls_hold_up_no_later_change(project, replica_set, server, service):
    async def answer(text):
        await until(lambda: text == "quick")
        return text

    project.use_server(replica_set)
    project.db.create_collection("tickets")
    server.answer = answer
    daemon = service.start("--from", "tickets", *server.flags(), command="sync")
    daemon.wait_until(lambda: (service.status()["sync"] or {}).get("lag_seconds") == 0)
    for count in range(1, 13):
        project.db.tickets.insert_one({"text": f"slow {count}"})
        daemon.wait_until(lambda count=count: server.in_flight == count)
    project.db.tickets.insert_one({"text": "quick"})
    daemon.wait_until(project.db.prompt.find_one)


def test_a_stop_starts_no_call_and_stores_the_answers_in_flight(project, server, service):
    is_open = False

    async def answer(text):
        await until(lambda: is_open)
        await asyncio.sleep(0.5)
        return text

    server.answer = answer
    project.environment["PIPELINE_LIMITS__CALLS_AT_ONCE"] = "3"
    del project.environment["PIPELINE_JOB__USE"]
    daemon = service.start(*server.flags())
    service.submit(texts(500))
    daemon.wait_until(lambda: server.in_flight == 3)
    service.signal(signal.SIGTERM, "STOPPING=1")
    is_open = True
    daemon.finish()
    assert server.most_in_flight == 3 and len(server.requests) < 30
    assert project.db.prompt.count_documents({}) == len(server.requests)


def test_a_live_sync_waits_out_an_outage_and_feeds_the_next_job(
    project, replica_set, server, service
):
    project.use_server(replica_set)
    project.environment["PIPELINE_LIMITS__RETRY_SECONDS"] = "0.2"
    tickets = project.db.tickets
    tickets.insert_many([{"_id": 1, "subject": "a", "body": "b"}, {"_id": 2, "subject": " "}])
    server.answer = lambda text: error(503, "Loading.", headers={"Retry-After": "0"})
    source = "--from", "tickets", "--in-place"
    flags = server.flags("{subject} {body}", schema=json.dumps(SCHEMA), into="triage")
    daemon = service.start(*source, *flags, command="sync")
    daemon.wait_until(lambda: "503: Loading" in (service.status()["waiting_for"] or ""))
    daemon.wait_until(lambda: (service.status()["remote"] or {}).get("refused"))
    assert "Remote model:" in project.cli("status").stdout
    server.answer = lambda text: '{"team": "sales"}' if len(text) == 3 else f"To {text}"
    daemon.wait_until(lambda: tickets.find_one({"_id": 1, "triage.team": "sales"}))
    tickets.insert_one({"_id": 3, "subject": "a", "body": "b"})
    daemon.wait_until(lambda: tickets.find_one({"_id": 3, "triage": {"team": "sales"}}))
    assert server.answered == ["a b"] and project.failures() == []

    with pipeline.connect(state_dir=str(project.state)) as client:
        assert client.call({"subject": "c", "body": "d"}) == {"triage": {"team": "sales"}}
    second = *server.flags("{triage.team}", into="reply"), "--after", "prompt:triage"
    project.cli("sync", "--once", *source, *second, "--state-dir", "second")
    assert [each.get("reply") for each in project.stored("tickets")] == [
        "To sales",
        None,
        "To sales",
    ]
    daemon.process.terminate()
    daemon.finish()
    project.cli("report")
    assert "input tokens" in (project.folder / "report.html").read_text()
