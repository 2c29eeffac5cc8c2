"""`search`, on results that real runs stored and on many made-up vectors."""

import gc
import weakref

import bson
import numpy as np
import pytest
from bson import Binary, ObjectId
from bson.binary import BinaryVectorDtype

import pipeline
from pipeline.core.settings import JobSettings
from pipeline.definition.loading import LoadedJob
from pipeline.definition.spec import spec_from_object
from pipeline.jobs.embed import Embed
from pipeline.jobs.images.jobs import EmbedImages
from pipeline.mongo import nearest
from pipeline.workers.sinks.replace import Replace
from tests.jobs import test_images, tiny

TEXTS = list(dict.fromkeys(text for text in tiny.texts(40, 12) if text))
RECORDS = [{"_id": n, "text": text, "odd": n % 2} for n, text in enumerate(TEXTS)]


class Halves(Embed):
    name = "embed"

    def infer(self, items):
        return {
            "embedding": self.__built_in__.columns([item["tokens"] for item in items])["embedding"][
                :, :32
            ]
        }


class Counts(Embed):
    """A query has no field `odd`."""

    name = "embed"
    sign: int = 1

    def infer(self, items):
        vectors = self.__built_in__.columns([item["tokens"] for item in items])["embedding"]
        return {"embedding": self.sign * vectors, "odd": [item["fields"]["odd"] for item in items]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [tmp_path_factory.mktemp(family) for family in ("bert", "distilbert")]
    for folder, family in zip(folders, ("bert", "distilbert"), strict=True):
        tiny.save_model(folder, family)
    return list(map(str, folders))


class Library:
    """Stores results as a run would, without its processes."""

    def __init__(self, project, model):
        self.db, self.model = project.db, model
        self.flags = {"uri": project.environment["PIPELINE_MONGO__URI"], "database": self.db.name}

    def info(self, job=Embed, **options):
        settings = JobSettings(options={"model": self.model, **options})
        loaded = LoadedJob(spec_from_object(job, settings))
        return loaded.info(loaded.instance())

    def put(self, documents, job=Embed, **options):
        sink = Replace(self.info(job, **options))
        encoded = [sink.encode(each, each["_id"], b"print", None) for each in documents]
        self.db.embed.insert_many(map(bson.decode, encoded))

    def vectors(self, texts, **options):
        job = Embed(**{"model": self.model, **options})
        job.load_model("cpu")
        return tiny.vectors(job, texts)

    def embed(self, records=RECORDS, **options):
        vectors = self.vectors([each["text"] for each in records], **options)
        rows = zip(records, vectors, strict=True)
        self.put([{**record, "embedding": vector} for record, vector in rows], **options)

    def forget_options(self):
        """As release 0.1.0 stored them."""
        self.db.embed.update_many({}, {"$unset": {"_pipeline.embed.opts": ""}})

    def search(self, text=TEXTS[3], job=Embed, options=(), **flags):
        options = {"model": self.model, **dict(options)}
        return pipeline.search(job, text, options=options, **self.flags | flags)


@pytest.fixture
def library(project, models, home):
    return Library(project, models[0])


def ids(results):
    return [each["document"]["_id"] for each in results]


@pytest.mark.parametrize("form", ["binary", "array"])
def test_the_order_and_scores_are_numpys_over_many_batches(library, monkeypatch, form):
    monkeypatch.setattr(nearest, "_BATCH_BYTES", 2**14)
    chance = np.random.default_rng(0)
    rows = (chance.normal(size=(600, 64)) * chance.uniform(0.1, 9, (600, 1))).astype("float32")
    rows[300:] = rows[:300]  # Of equals, the earlier comes first.
    keys = [(n, str(n), ObjectId(), {"key": n, "part": 0})[n % 4] for n in range(600)]
    stored = rows if form == "binary" else rows.tolist()
    library.put([{"_id": key, "embedding": row} for key, row in zip(keys, stored, strict=True)])
    rows, query = rows.astype(float), library.vectors(["tea"])[0].astype(float)
    scores = (rows * query).sum(1) / np.linalg.norm(rows, axis=1) / np.linalg.norm(query)
    for limit in (1, 25, 10**9):
        best, results = (
            np.argsort(-scores, kind="stable")[:limit],
            library.search("tea", limit=limit),
        )
        assert [each["document"] for each in results] == [{"_id": keys[at]} for at in best]
        assert [each["score"] for each in results] == pytest.approx(scores[best], abs=1e-6)


def test_only_the_jobs_own_results_that_match_and_have_a_vector_are_ranked(library, caplog):
    library.embed()
    query = library.vectors([TEXTS[3]])[0]
    library.db.embed.insert_one({"_id": "a stranger's", "embedding": query.tolist(), "odd": 1})
    spoiled = [None, "text", [], ["a"] * 64, 0 * query, np.nan * query, Binary(b"\x27", 9)]
    library.put([{"_id": -1 - n, "embedding": each} for n, each in enumerate(spoiled)])
    small = Binary.from_vector([1] * 64, BinaryVectorDtype.INT8)
    library.put([{"_id": 99, "embedding": small}])
    assert sorted(ids(library.search(limit=99))) == [*range(len(TEXTS)), 99]
    assert "left out 7 results with no usable vector" in caplog.text
    odd = library.search(where={"odd": 1}, limit=99)
    assert odd[0] == {"score": pytest.approx(1), "document": RECORDS[3]}
    assert sorted(ids(odd)) == list(range(1, len(TEXTS), 2))
    assert library.search(where='{"odd": 2}') == []
    assert "matches --where" in caplog.text


def test_vectors_made_otherwise_are_left_out_or_an_error_if_there_are_no_others(
    library, models, caplog
):
    library.embed()
    for options in {"model": models[1]}, {"prefix": "the "}, {"text": "body"}:
        with pytest.raises(pipeline.UsageError, match="another model or other options"):
            library.search(options=options)
    library.embed([{"_id": "late", "text": "tea"}], model=models[1])
    assert sorted(ids(library.search(limit=99))) == list(range(len(TEXTS)))
    assert "left out 1 result that another model or other options made" in caplog.text
    assert ids(library.search(where={"odd": 1}, options={"keep": ["odd"]}))[0] == 3


def test_the_digest_is_frozen_and_ignores_how_results_are_stored(library):
    library.model = Embed.model
    digest = library.info().made_with
    assert digest.hex() == "e43f294b1036"
    assert (
        library.info(Embed(merge=True, vectors="array"), into="v", query_prefix="q").made_with
        == digest
    )
    assert library.info(Embed(version=2)).made_with != digest


def test_results_without_a_digest_are_checked_by_embedding_their_texts(library, models, caplog):
    library.embed()
    library.forget_options()
    assert ids(library.search())[0] == 3
    assert not caplog.text
    with pytest.raises(pipeline.UsageError, match="their texts get other vectors now"):
        library.search(options={"model": models[1]})
    with pytest.raises(pipeline.UsageError, match="have 64 numbers, and the query 32"):
        library.search(job=Halves)
    library.db.embed.update_one({"_id": 3}, {"$set": {"text": "water boils"}})
    with pytest.raises(pipeline.UsageError, match="their texts get other vectors now"):
        library.search()
    library.db.embed.update_many({}, {"$set": {"_pipeline.embed.fields": ["embedding"]}})
    assert ids(library.search())[0] == 3  # Merged, so its owner may have edited it.
    library.db.embed.update_many({}, {"$unset": {"text": ""}})
    assert ids(library.search())[0] == 3
    assert "cannot tell whether" in caplog.text


def test_vectors_that_another_job_has_merged_over_are_an_error(library, models):
    library.embed(RECORDS[:3])
    for number, vector in enumerate(library.vectors(TEXTS[:3], model=models[1])):
        merged = {"embedding": vector.tolist(), "_pipeline.other": {"fields": ["embedding"]}}
        library.db.embed.update_one({"_id": number}, {"$set": merged})
    with pytest.raises(pipeline.UsageError, match="their texts get other vectors now"):
        library.search()


def test_a_query_goes_through_a_subclasss_infer_or_provably_need_not(library):
    rows = list(zip(RECORDS, library.vectors(TEXTS), strict=True))
    library.put([{**record, "embedding": row[:32]} for record, row in rows], Halves)
    assert library.search(job=Halves)[0] == {"score": pytest.approx(1), "document": RECORDS[3]}
    library.db.embed.drop()
    library.put([{**record, "embedding": row} for record, row in rows], Counts)
    assert ids(library.search(job=Counts))[0] == 3
    library.db.embed.drop()
    library.put([{**record, "embedding": -row} for record, row in rows], Counts, sign=-1)
    with pytest.raises(pipeline.UsageError, match="reads fields that a query lacks"):
        library.search(job=Counts, options={"sign": -1})


def test_an_image_finds_its_like(library, home):
    tiny.save_image_model(home, "vit")
    library.model, job = str(home), tiny.loaded(EmbedImages, home)
    vectors = job.__built_in__.network(
        [job.preprocess({"path": each})["pixels"] for each in test_images.PHOTOS]
    )
    library.put([{"_id": n, "embedding": each} for n, each in enumerate(vectors)], EmbedImages)
    test_images.PHOTO.save(small := home / "small.png")
    assert ids(library.search(small, EmbedImages, collection="embed")) == [1, 0]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ({"text": " "}, "must be some text"),
        ({"text": ["tea"]}, "must be some text"),
        ({"text": "caf\udce9"}, "not valid Unicode"),
        ({"limit": 0}, "1 or more"),
        ({"where": "{odd}"}, "Cannot read the filter"),
        ({"where": {"odd": {"$nope": 1}}}, "MongoDB refuses the filter"),
        ({"collection": "absent"}, "absent holds no results"),
        ({"options": {"into": "v"}}, "has a vector in 'v'"),
        ({"job": "classify"}, "cannot embed a query"),
    ],
)
def test_a_bad_request_is_named(library, flags, said):
    library.embed(RECORDS[:2])
    with pytest.raises(pipeline.UsageError, match=said):
        library.search(**flags)


def test_the_command_finds_a_passage_with_the_querys_own_prefix(project, models):
    project.records([{"id": 1, "body": "The tea boils. The water boils."}])
    flags = ["--job", "embed", "--key", "id", "--option", f"model={models[0]}"]
    for option in "text=body", "into=v", "passage_tokens=8":
        flags += ["--option", option]
    project.run(*flags)
    flags += ["--option", "query_prefix=The "]
    best, _ = project.cli("search", "water boils.", "--json", *flags).lines
    passage = {"id": 1, "text": "The water boils.", "start": 15, "end": 31}
    assert best == {
        "score": pytest.approx(1),
        "document": {"_id": {"key": 1, "part": 1}, **passage},
    }


@pytest.mark.parametrize(
    "how", ["merge = True", "def write(self, db, documents): save(db, documents)"]
)
def test_merged_results_and_those_of_a_custom_write_are_searched(project, models, how):
    project.job(f"""
        from pipeline.jobs.embed import Embed

        def save(db, documents):
            for each in documents:
                db.articles.replace_one({{"_id": each["_id"]}}, each)

        class Mine(Embed):
            collection = "articles"
            vectors = "array"
            model: str = {models[0]!r}
            print("Imported.")
            {how}
        """)
    project.db.articles.insert_many(
        [{"_id": 0, "text": "tea"}, {"_id": 1, "text": "The\x1b water"}]
    )
    project.records(project.db.articles.find())
    project.run()
    found = project.cli("search", "the water", "--limit", 1)
    assert (found.stdout, found.stderr) == ("1.000  1\n       The\\x1b water\n", "Imported.\n")
    assert "other options" in project.cli("search", "tea", "--option", "prefix=a", status=2).stderr


def test_the_model_is_kept_until_another_is_needed(library, models, monkeypatch):
    from pipeline.runs import search

    loaded, load_on = [], search.load_on
    monkeypatch.setattr(
        search, "load_on", lambda *given: loaded.append(weakref.ref(given[1])) or load_on(*given)
    )
    vectors = zip(RECORDS, library.vectors(TEXTS), strict=True)
    library.put([x | {"embedding": vector} for x, vector in vectors], passage_tokens=30)
    for _ in range(3):
        assert ids(library.search(options={"passage_tokens": 30}))[0] == 3
    assert len(loaded) == 1 and not gc.get_freeze_count()
    library.search(options={"passage_tokens": 30, "query_prefix": "tea "})
    gc.collect()
    assert [each() is None for each in loaded] == [True, False]


def test_reranking_gives_the_cross_encoders_scores(library):
    from sentence_transformers import CrossEncoder

    library.embed()
    hits, query = library.search(rerank=True, limit=5), TEXTS[3]
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    scores = model.predict([(query, text) for text in TEXTS])
    assert ids(hits) == np.argsort(-scores)[:5].tolist()
    assert np.allclose([each["rerank_score"] for each in hits], np.sort(scores)[:-6:-1], atol=1e-4)
    with pytest.raises(pipeline.UsageError, match="is no cross-encoder"):
        library.search(rerank=True, set=[f"search.reranker={library.model}"])
    library.db.embed.update_many({}, {"$unset": {"text": ""}})
    with pytest.raises(pipeline.UsageError, match="these results hold none"):
        library.search(rerank=True)
