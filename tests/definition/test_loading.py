"""Finding a job, giving it its options, and refusing the usual mistakes."""

import textwrap
from pathlib import Path

import pytest

from pipeline.core.config import Flags, load_settings
from pipeline.core.errors import UsageError
from pipeline.definition.loading import LoadedJob
from pipeline.definition.spec import spec_from_settings

HEADER = "from pipeline import Job\n"
TWO_JOBS = HEADER + "class First(Job): pass\nclass Second(Job): pass\n"
OPTIONS = """
from __future__ import annotations
from pathlib import Path
from typing import ClassVar, Literal
from pipeline import Job

class Options(Job):
    count: int = 1
    ratio: float = 0.5
    strict: bool = False
    code: str = ""
    sizes: list[int] | None = None
    mode: Literal["fast", "exact"] = "fast"
    file: Path | None = None
    shared: ClassVar[int] = 0
    _hidden: int = 0
"""


def load(**flags):
    loaded = LoadedJob(spec_from_settings(load_settings(Flags(**flags)).job))
    job = loaded.instance()
    return job, loaded.info(job)


@pytest.fixture
def load_class(save):
    def with_body(body):
        save("job.py", HEADER + "class Mine(Job):\n" + textwrap.indent(body, "    "))
        return load(job="job.py")[1]

    return with_body


def test_a_files_only_job_is_found_and_may_import_its_neighbours(save):
    save("jobs/shared_base.py", HEADER + "class Base(Job): version = 7")
    save("jobs/queue.py", "from shared_base import Base\nimport queue\nclass Mine(Base): pass")
    info = load(job="jobs/queue.py")[1]
    assert (info.name, info.collection, info.version) == ("mine", "mine", 7)


def test_a_job_is_chosen_by_name_from_a_file_or_a_module(save):
    save("app/shop/jobs.py", TWO_JOBS)
    assert load(job="app/shop/jobs.py:Second")[1].name == "second"
    assert load(job="app.shop.jobs:First")[1].name == "first"
    config = save("app/config.toml", 'job.use = "shop.jobs:Second"')
    assert load(config=config)[1].name == "second"


def test_a_job_from_functions_is_named_after_its_module(save):
    save("scores.py", HEADER + "job = Job.from_functions(preprocess=dict, key='id')")
    info = load(job="scores.py")[1]
    assert (info.name, info.key) == ("scores", "id")


def test_settings_override_the_jobs_own_attributes(save):
    save("job.py", HEADER + "class Mine(Job): key, collection = 'id', 'own'")
    info = load(job="job.py", key=["a", "b"], collection="other", set=["job.merge=upsert"])[1]
    assert (info.key, info.collection, info.merge) == (("a", "b"), "other", "upsert")


@pytest.mark.parametrize(
    "use, source, message",
    [
        (None, "", "No job is chosen"),
        ("embd", "", "Did you mean 'embed'"),
        ("gone.py", "", "gone.py: No such file"),
        ("gone:Job", "", "No module named 'gone'"),
        ("job.py", HEADER, "defines no job"),
        ("job.py", TWO_JOBS, "several jobs: First, Second"),
        ("job.py:Frist", TWO_JOBS, "Did you mean 'First'"),
        ("job.py", "\nclass Mine(", r'(?s)SyntaxError.*job.py", line 2'),
        ("job.py", "raise SystemExit(0)", "Cannot import .*SystemExit"),
    ],
)
def test_a_job_that_cannot_be_found_says_why(save, use, source, message):
    save("job.py", source)
    with pytest.raises(UsageError, match=message):
        load(job=use)


@pytest.mark.parametrize(
    "name, text, value",
    [
        ("count", "3", 3),
        ("ratio", "1", 1.0),
        ("strict", "true", True),
        ("strict", "False", False),
        ("code", "007", "007"),
        ("code", "a=b,c", "a=b,c"),
        ("sizes", "1,2", [1, 2]),
        ("sizes", "[1, 2]", [1, 2]),
        ("sizes", "1", [1]),
        ("mode", "exact", "exact"),
        ("file", "a.txt", Path("a.txt")),
    ],
)
def test_an_option_gets_its_annotations_type(save, name, text, value):
    save("job.py", OPTIONS)
    assert repr(getattr(load(job="job.py", option=[f"{name}={text}"])[0], name)) == repr(value)


@pytest.mark.parametrize(
    "option, message",
    [
        ("cuont=1", "Did you mean 'count'"),
        ("count=1.5", "Wrong value '1.5' for the option count"),
        ("strict=maybe", "for the option strict"),
        ("mode=slow", "for the option mode"),
        ("shared=1", "no option 'shared'"),
        ("_hidden=1", "no option '_hidden'"),
        ("count", "takes NAME=VALUE"),
    ],
)
def test_a_wrong_option_is_refused(save, option, message):
    save("job.py", OPTIONS)
    with pytest.raises(UsageError, match=message):
        load(job="job.py", option=[option])


def test_options_that_are_paths_follow_the_config_file_and_are_fingerprinted_as_written(save, home):
    use = str(save("job.py", OPTIONS))
    text = '[job.options]\ncode = "./model"\nfile = "words.txt"'
    job, info = load(job=use, config=save("a/config.toml", text))
    assert (job.code, job.file) == (f"{home}/a/model", home / "a/words.txt")
    moved = save("b/config.toml", text)
    assert load(job=use, config=moved)[1].salt == info.salt
    job, changed = load(job=use, config=moved, option=["code=./other"])
    assert job.code == "./other"
    assert changed.salt != info.salt


@pytest.mark.parametrize(
    "body, message",
    [
        ("def preproces(self, record): pass", "Did you mean the hook preprocess"),
        ("def loadModel(self, device): pass", "Did you mean the hook load_model"),
        ("def predict(self, items): pass", "Did you mean the hook infer"),
        ("colection = 'scores'", "Did you mean the attribute collection"),
        ("threadsafe = True", "Did you mean the attribute thread_safe"),
        ("def lookup(self, items): pass", r"lookup\(self, db, items\)"),
        ("async def lookup(self, db, items): pass", "plain def"),
        ("merge = 'yes'", "merge cannot be 'yes'"),
        ("name = 'a.b'", "cannot hold a dot"),
        ("collection = 'a$b'", "does not allow a collection"),
        ("key = ()", "key is empty"),
        ("merge = True\ndef preprocess(self, record): yield record", "cannot yield parts"),
    ],
)
def test_a_mistake_in_the_class_says_what_to_change(load_class, body, message):
    with pytest.raises(UsageError, match=message):
        load_class(body)


@pytest.mark.parametrize(
    "body",
    [
        "def lengths(self): pass\n@property\ndef size(self): return self.lengths()",
        "names = ['a']\ndef label(self): return [name for name in self.names]",
        "keys: int = 2",
        "def _predict(self): pass",
    ],
)
def test_helpers_and_options_may_resemble_our_names(load_class, body):
    assert load_class(body).hooks == set()
