"""`embed`'s newer options: what they do, what they refuse, and that they recompute nothing."""

import pytest

from pipeline.core.errors import UsageError
from pipeline.core.settings import JobSettings
from pipeline.definition.loading import LoadedJob
from pipeline.definition.spec import spec_from_settings
from pipeline.jobs.embed import Embed
from tests.jobs import tiny
from tests.support.project import ROOT


class Declares(Embed):
    prefix: str = "mine: "
    query_prefix: str = ""
    into: str = "embedding"
    passage_tokens: int


class Reads(Embed):
    prefix = "mine: "

    def preprocess(self, record):
        return super().preprocess({"text": self.prefix + record["text"]})


class Assigns(Embed):
    def __init__(self):
        self.into = "elsewhere"


class Defines(Embed):
    def passage_tokens(self):
        return 5


class HasARevision(Embed):
    revision = 7

    def setup_db(self, db):
        db.revisions.insert_one({"number": self.revision})


class Sets(Embed):
    prefix = "passage: "


# Computed by release 0.1.0. If one changes, an upgrade recomputes its users' results.
RELEASED_SALTS = [
    ("HasARevision", {}, "ad2efcae2a018a433107704d8fde5561"),
    ("embed", {}, "ad2efcae2a018a433107704d8fde5561"),
    ("classify", {}, "096c1b06af2799d621c6d2a8428a4408"),
    (
        "embed",
        {"text": "body", "keep": ["id"], "precision": "bfloat16"},
        "18e760da999f32cdfc66006bb6f6590f",
    ),
    ("examples/passages/job.py", {}, "1ca180ab501effd97dc9d15f02d84f41"),
    ("Declares", {}, "b541009702f14ad4d6f9d337b1fec0e1"),
    ("Declares", {"query_prefix": "q", "passage_tokens": 0}, "40afa2db6c9670e5c9b71e9b204cf346"),
    ("Reads", {}, "ad2efcae2a018a433107704d8fde5561"),
    ("Assigns", {}, "ad2efcae2a018a433107704d8fde5561"),
    ("Defines", {}, "ad2efcae2a018a433107704d8fde5561"),
]


def load(use="embed", merge=None, **options):
    use = f"{__name__}:{use}" if use[0].isupper() else str(ROOT / use) if "/" in use else use
    loaded = LoadedJob(spec_from_settings(JobSettings(use=use, merge=merge, options=options)))
    job = loaded.instance()
    return job, loaded.info(job).salt.hex()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tiny.save_model(folder := tmp_path_factory.mktemp("bert"))
    return str(folder)


@pytest.mark.parametrize(("use", "options", "salt"), RELEASED_SALTS)
def test_released_jobs_keep_their_fingerprints(use, options, salt):
    assert load(use, **options)[1] == salt


def test_only_an_option_that_changes_stored_results_changes_the_fingerprint():
    defaults = {"into": "embedding", "prefix": "", "passage_tokens": 0, "passage_overlap": 0}
    assert load(**defaults, query_prefix="query: ")[1] == load()[1]
    changes = [{}, {"into": "v"}, {"prefix": "passage: "}, {"passage_tokens": 50}]
    changes += [{"passage_tokens": 50, "passage_overlap": 5}, {"precision": "fastest"}]
    assert len({load(**each)[1] for each in changes}) == len(changes)
    assert load("Sets")[1] == load(prefix="passage: ")[1]
    assert load("Reads", prefix="other: ")[1] != load("Reads")[1]


@pytest.mark.parametrize(
    ("use", "options", "seen"),
    [
        ("Declares", {"into": "$not a field", "passage_tokens": -1, "query_prefix": "q"}, "tea"),
        ("Reads", {}, "mine: tea"),
        ("Assigns", {}, "tea"),
        ("Defines", {}, "tea"),
        ("Sets", {}, "passage: tea"),
    ],
)
def test_a_subclass_that_uses_a_name_itself_keeps_its_meaning(model, use, options, seen):
    job, plain = load(use, model=model, **options)[0], Embed(model=model)
    item = job.preprocess({"text": "tea"})
    assert [item["tokens"]] == tiny.tokens_of(plain, [seen])
    assert job.__built_in__.query_item("tea") == plain.__built_in__.query_item("tea")
    job.load_model("cpu")
    assert job.infer([item])[0].keys() == {"text", "embedding"}


def test_texts_and_queries_get_their_own_prefixes_and_the_vector_its_field(model):
    job = tiny.loaded(Embed, model, into="vector", prefix="the ", query_prefix="water ")
    items = [job.preprocess({"text": "tea"}), job.__built_in__.query_item("tea")]
    plain = tiny.tokens_of(Embed(model=model), ["the tea", "water tea"])
    assert [item["tokens"] for item in items] == plain
    stored, query = job.infer(items)
    assert stored.pop("vector").shape == query.pop("vector").shape == (64,)
    assert (stored, query) == ({"text": "tea"}, {"_tokens": 4})


@pytest.mark.parametrize("use", ["embed", "classify", "embed-images", "classify-images"])
def test_newer_options_count_only_when_they_are_not_at_their_defaults(use):
    newer = {"revision": ("", "v2")}
    newer |= {"into": ("", "tone"), "scores": (False, True)} if "classify" in use else {}
    assert load(use, **{name: default for name, (default, _) in newer.items()})[1] == load(use)[1]
    for name, (_, other) in newer.items():
        # The revision is in each result's mark instead.
        assert (load(use, **{name: other})[1] == load(use)[1]) == (name == "revision")


def test_a_folder_has_no_revision(model):
    with pytest.raises(UsageError, match="is a folder, so it has no revision 'v2'"):
        load(model=model, revision="v2")[0].__built_in__.prepare()


def test_a_query_is_never_split(model):
    text = "tea " * 99
    item = Embed(model=model, passage_tokens=10).__built_in__.query_item(text)
    assert [item["tokens"]] == tiny.tokens_of(Embed(model=model), [text])


@pytest.mark.parametrize(
    ("options", "said"),
    [
        *(({"into": name}, "into cannot be") for name in ("", "a.b", "$v", "_id", "text")),
        ({"into": "start", "passage_tokens": 50}, "in use"),
        ({"passage_tokens": -1}, "0 or more"),
        ({"passage_overlap": 5}, "needs a larger passage_tokens"),
        ({"passage_tokens": 50, "merge": True}, "cannot be used with"),
        ({"passage_tokens": 161}, "over the 160 that the model reads"),
        ({"passage_tokens": 6, "passage_overlap": 2, "prefix": "the tea "}, "take 6"),
    ],
)
def test_a_bad_value_is_refused_before_any_record(model, options, said):
    with pytest.raises(UsageError, match=said):
        load(model=model, **options)[0].__built_in__.prepare()


def test_a_run_stores_passages_as_parts(project, model):
    project.records([{"id": 1, "text": "The tea boils. The water boils."}, {"id": 2}])
    flags = "--job", "embed", "--key", "id", "--option", f"model={model}", "--option", "into=v"
    run = project.run(*flags, "--option", "passage_tokens=8", status=1)
    assert run.counts == {"stored": 1, "failed": 1}
    stored = project.stored("embed")
    assert [len(each.pop("v").as_vector().data) for each in stored] == [64, 64]
    assert stored == [
        {"_id": {"key": 1, "part": 0}, "id": 1, "text": "The tea boils.", "start": 0, "end": 14},
        {"_id": {"key": 1, "part": 1}, "id": 1, "text": "The water boils.", "start": 15, "end": 31},
    ]
