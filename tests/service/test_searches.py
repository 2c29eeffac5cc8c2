"""`/v1/search`, and the vectors that the service keeps in memory for it."""

import signal
import sys
import threading

import bson
import numpy as np
import pytest

import pipeline
from pipeline.core.settings import JobSettings, MongoSettings
from pipeline.definition.loading import LoadedJob
from pipeline.definition.spec import spec_from_settings
from pipeline.mongo.extended_json import from_json
from pipeline.service.searches import matrix, searcher
from pipeline.service.searches.messages import SearchSetup, ToSearch
from pipeline.workers.sinks.replace import Replace
from tests.jobs import tiny
from tests.service.test_calls import TOKEN, Tcp
from tests.support.waiting import wait_for

SIZE = 8
QUERY = np.arange(1.0, SIZE + 1)


class Held:
    """A searcher in this process, on made-up vectors."""

    def __init__(self, project, memory_bytes=2**30):
        loaded = LoadedJob(spec_from_settings(JobSettings(use="embed")))
        info, self.results = loaded.info(loaded.instance()), project.db.embed
        self._sink, self.vectors = Replace(info), {}
        mongo = MongoSettings(project.environment["PIPELINE_MONGO__URI"], project.db.name)
        self.searcher = searcher.Searcher(SearchSetup(mongo, info, "", memory_bytes, ""))

    def follow(self):
        def follow():
            with pytest.raises(SystemExit):
                self.searcher.follower.follow_forever()

        threading.Thread(target=follow, daemon=True).start()

    def stop(self):
        self.searcher.follower._current_revisions = self.searcher.follower._follow = sys.exit

    def put(self, vectors):
        self.results.delete_many({"_id": {"$in": list(vectors)}})
        self.vectors |= vectors
        results = ((n, {"n": n, "embedding": np.float32(row)}) for n, row in vectors.items())
        self.results.insert_many(
            bson.decode(self._sink.encode(x, n, b"print", None)) for n, x in results
        )

    def ask(self, limit=5, where="{}"):
        return self.searcher.answer(ToSearch(0, "", QUERY.tolist(), limit, where, False))

    def ids(self, *arguments):
        return [each["document"]["n"] for each in from_json(self.ask(*arguments).body)["results"]]

    def expected(self, limit=5, matches=lambda n: True):
        rows = {n: np.float64(np.float32(row)) for n, row in self.vectors.items() if matches(n)}
        return sorted(rows, key=lambda n: -rows[n] @ QUERY / np.linalg.norm(rows[n]))[:limit]


def random_rows(count):
    return dict(enumerate(np.random.default_rng(0).standard_normal((count, SIZE))))


def test_the_order_is_numpys_with_any_filter_in_memory_or_not(project, home, monkeypatch):
    monkeypatch.setattr(matrix, "_BLOCK_ROWS", 1000)
    held, small = Held(project), Held(project, memory_bytes=10_000)
    held.put(random_rows(6000))
    held.results.insert_many([{"embedding": QUERY.tolist(), "n": -1}])  # It is not the job's.
    held.searcher.follower._read_all()
    with pytest.raises(matrix.TooManyVectors):
        small.searcher.follower._read_all()
    assert held.searcher.follower.matrix and not small.searcher.follower.matrix
    for limit in 1, 10, 700:
        for every in 1, 2, 50, 1500, 10**6:
            where = f'{{"n": {{"$mod": [{every}, {every - 1}]}}}}'
            expected = held.expected(limit, lambda n, every=every: n % every == every - 1)
            assert held.ids(limit, where) == expected
            assert held.ask(limit, where).body == small.ask(limit, where).body

    narrow, worst = '{"n": {"$lt": 3}}', held.expected(6000)[-1]
    assert (
        len(held.ids(5, narrow)) == 3
        and held.searcher.follower.matrix.ruled_out(narrow) is not None
    )
    held.results.update_one({"_id": worst}, {"$set": {"n": -5}})
    held.searcher.follower._read([worst])
    assert held.ids(5, narrow) == [*held.expected(5, lambda n: n < 3), -5]

    gone = held.expected(40)  # The searcher has yet to hear of this.
    held.results.delete_many({"_id": {"$in": gone}})
    assert held.ids() == held.expected(5, lambda n: n not in gone)


@pytest.mark.parametrize("has_stream", [True, False])
def test_it_follows_writes_deletes_and_drops(project, home, replica_set, has_stream):
    if has_stream:
        project.use_server(replica_set)
    held = Held(project)
    held.follow()
    follower = held.searcher.follower
    assert held.ids() == []
    held.put(random_rows(50))
    wait_for(lambda: follower.matrix and len(follower.matrix.rows) == 50)
    held.put({7: QUERY, 50: QUERY + 1, held.expected()[0]: -QUERY})
    wait_for(lambda: held.ids() == held.expected())
    held.results.delete_one({"_id": 7})
    held.results.update_one({"_id": 50}, {"$set": {"_pipeline.embed.opts": b"other"}})
    wait_for(lambda: len(follower.matrix.rows) == 49)
    held.results.drop()
    held.vectors = {}
    held.put({99: QUERY})
    wait_for(lambda: held.ids() == [99] and follower.matrix and len(follower.matrix.rows) == 1)
    held.stop()


def test_a_filter_runs_no_javascript_and_has_a_time_limit(project, home, monkeypatch):
    held = Held(project)
    held.put(random_rows(3))
    function = '{"$function": {"body": "() => true", "args": [], "lang": "js"}}'
    for where in '{"$where": "true"}', f'{{"$or": [{{"$expr": {function}}}]}}':
        assert held.ask(5, where).status == 400 and "JavaScript" in held.ask(5, where).body
    assert held.ask(5, "[1]").status == held.ask(5, '{"n": {"$nope": 1}}').status == 400
    monkeypatch.setattr(searcher, "FILTER_SECONDS", 0.001)
    held.put(random_rows(2000))
    slow = '{"$expr": {"$lt": [{"$size": {"$range": [0, {"$add": ["$n", 100000]}]}}, 0]}}'
    assert "Index the fields" in held.ask(5, slow).body


def test_an_application_searches_through_a_sync(project, replica_set, service):
    import openai

    project.use_server(replica_set)
    del project.environment["PIPELINE_JOB__USE"]
    tcp = Tcp(project)
    tiny.save_embedder(project.folder / "tiny")
    tiny.save_model(project.folder / "ranker", labels=1)
    texts = list(dict.fromkeys(filter(None, tiny.texts(70, 12))))
    project.db.tips.insert_many({"_id": n, "body": x, "odd": n % 2} for n, x in enumerate(texts))
    flags = ["--from", "tips", "--in-place", "--job", "embed"]
    for option in "model=./tiny", "text=body", "query_prefix=tea ":
        flags += ["--option", option]
    project.environment["PIPELINE_SEARCH__RERANKER"] = str(project.folder / "ranker")
    sync = service.start(*flags, command="sync")
    sync.wait_to_say(f"{len(texts)} stored")
    client = pipeline.connect(url=tcp.address, token=TOKEN)
    with pytest.raises(pipeline.UsageError, match=r"search\.serve = true"):
        client.search("kettle")
    project.write("config.toml", "search.serve = true")
    service.signal(signal.SIGHUP, "READY=1")

    for words, asked in [
        ([], {}),
        (["--where", '{"odd": 1}', "--rerank"], {"where": {"odd": 1}, "rerank": True}),
    ]:
        command = "search", "kettle", "--limit", "4", "--json", "--option", "query_prefix=tea "
        printed, hits = (
            project.cli(*command, *words).lines,
            client.search("kettle", limit=4, **asked),
        )
        assert [each.pop("document") for each in hits] == [each.pop("document") for each in printed]
        assert len(hits) == 4 and hits == [pytest.approx(each, abs=1e-5) for each in printed]
    assert set(hits[0]) == {"score", "rerank_score"}

    project.db.tips.insert_one({"_id": "new", "body": "tea kettle"})
    sync.wait_until(lambda: client.search("kettle", limit=1)[0]["document"]["_id"] == "new")
    sync.workers("search")[0].kill()
    assert client.search("kettle", limit=1)[0]["score"] == pytest.approx(1)
    for wrong in {"limit": 0}, {"limit": 10**6}, {"where": {"$where": "true"}}:
        with pytest.raises(pipeline.UsageError):
            client.search("kettle", **wrong)
    assert tcp.ask(b'{"query": "a"}', "/v1/search", token=None).status == 401
    assert (
        "filter" in tcp.ask(b'{"query": "a", "filter": {}}', "/v1/search").json["error"]["message"]
    )

    models = openai.OpenAI(base_url=f"http://{tcp.address}/v1", api_key=TOKEN, max_retries=0)
    assert [each.id for each in models.models.list()] == [str(project.folder / "tiny")]
    query = models.embeddings.create(model="", input="kettle", extra_body={"input_type": "query"})
    plain = models.embeddings.create(model="", input="tea kettle")
    assert np.allclose(query.data[0].embedding, plain.data[0].embedding, atol=1e-5)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        models.embeddings.create(model="", input=[[1, 2]])
