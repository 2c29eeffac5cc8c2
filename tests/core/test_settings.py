import operator
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core import log
from pipeline.core.config import Flags, load_settings
from pipeline.core.errors import UsageError

pytestmark = pytest.mark.usefixtures("home")


def load(**flags):
    return load_settings(Flags(**flags))


def test_a_flag_beats_the_environment_which_beats_the_file(save, monkeypatch):
    assert load().mongo.database == "pipeline"
    save("config.toml", '[mongo]\ndatabase = "file"\noutage_seconds = 5')
    assert load().mongo.database == "file"
    monkeypatch.setenv("PIPELINE_MONGO__DATABASE", "environment")
    assert load().mongo.database == "environment"
    assert load(set=["mongo.database=set"]).mongo.database == "set"
    mongo = load(set=["mongo.database=set"], database="flag").mongo
    assert (mongo.database, mongo.outage_seconds) == ("flag", 5)


def test_only_the_first_file_found_is_read(save, monkeypatch):
    save("etc/config.toml", "daemon.keep_days = 1")
    assert load().daemon.keep_days == 1
    for days, name in enumerate([".config/pipeline/config.toml", "config.toml"], 2):
        save(name, f"daemon.keep_days = {days}")
        assert load().daemon.keep_days == days
    monkeypatch.setenv("PIPELINE_CONFIG", str(save("named.toml", "daemon.keep_days = 4")))
    assert load().daemon.keep_days == 4
    assert load(config=save("empty.toml", "")).daemon.keep_days == 14


def test_paths_are_relative_to_the_file_or_else_to_the_working_folder(save, home):
    file = save("a:b/config.toml", '\ufeffstate_dir = "state"\r\njob.use = "../job.py:Name"\r\n')
    settings = load(config=file)
    assert (settings.state_dir, settings.job.use) == (f"{home}/a:b/state", f"{home}/job.py:Name")
    settings = load(config=file, state_dir="here", job="a:b/job.py")
    assert (settings.state_dir, settings.job.use) == (f"{home}/here", f"{home}/a:b/job.py")
    assert Path(load().state_dir) == home / ".local/state/pipeline"


@pytest.mark.parametrize(
    "name, text, value",
    [
        ("workers.preprocess", "4", 4),
        ("workers.preprocess", "auto", "auto"),
        ("mongo.database", "2024", "2024"),
        ("job.collection", "true", "true"),
        ("job.merge", "true", True),
        ("job.merge", "upsert", "upsert"),
        ("job.key", '["a", "b"]', ["a", "b"]),
        ("device.use", "cuda:0,cuda:1", ["cuda:0", "cuda:1"]),
        ("input.columns", "id, text", ["id", "text"]),
        ("input.delimiter", "\\t", "\t"),
        ("input.delimiter", ",", ","),
        ("input.quote", "", ""),
        ("input.types", '{id = "int"}', {"id": "int"}),
    ],
)
def test_text_from_a_flag_or_a_variable_gets_the_settings_type(monkeypatch, name, text, value):
    assert operator.attrgetter(name)(load(set=[f"{name}={text}"])) == value
    monkeypatch.setenv("PIPELINE_" + name.upper().replace(".", "__"), text)
    assert operator.attrgetter(name)(load()) == value


@pytest.mark.parametrize(
    "content, message",
    [
        ("[workers]\npreproces = 2", "Did you mean 'workers.preprocess'"),
        ("[mongodb]\nURI = 'private'", "Did you mean 'mongo.uri'"),
        ("uri = 'private'", "Did you mean 'mongo.uri'"),
        ("[job]\nstate_dir = 'x'", "Did you mean 'state_dir'"),
        ("[job.folders]\nuse = 'x'", "Unknown setting"),
        ("device.use = 'gpu'", "'gpu' for device.use .* 'auto', 'cuda', 'cpu'"),
        ("workers.write = 0", "0 for workers.write"),
        ("input.types.id = 'integer'", "'integer' for input.types.id .* 'int'"),
        ("mongo.uri = ''", "mongo.uri is empty"),
        ("\n[job", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_named_with_the_remedy(save, content, message):
    file = save("config.toml", content)
    with pytest.raises(UsageError, match=message) as raised:
        load()
    assert str(file) in str(raised.value)


def test_a_named_file_must_exist():
    with pytest.raises(UsageError, match=r"gone\.toml: No such file"):
        load(config="gone.toml")


def test_a_misspelt_variable_is_an_error_but_a_strangers_is_not(monkeypatch):
    monkeypatch.setenv("PIPELINE_ID", "17")
    assert load().mongo.uri is None
    monkeypatch.setenv("PIPELINE_MONGO__URL", "private")
    with pytest.raises(UsageError, match=r"\$PIPELINE_MONGO__URL\. Did you mean 'mongo\.uri'"):
        load()


@given(st.sampled_from(["ann", "ann@example.org"]), st.text("ab@:/%?# ", max_size=8))
def test_no_password_gets_through(user, middle):
    text = f"at mongodb+srv://{user}:x{middle}y@db/?tlsCertificateKeyFilePassword=z&w=1 now"
    expected = f"at mongodb+srv://{user}:***@db/?tlsCertificateKeyFilePassword=***&w=1 now"
    assert log.printable(text) == expected


def test_messages_keep_ports_and_lose_escape_codes():
    text = "mongodb://db:27017 refused ann@example.org"
    assert log.printable(f"\x1b[2J{text}") == f"\\x1b[2J{text}"


def test_a_uri_typed_in_the_wrong_place_is_shown_without_its_password(project):
    refusal = project.cli("plan", "--database", "mongodb://ann:secret@db", status=2).stderr
    assert "ann:***@db" in refusal
    assert "secret" not in refusal


@pytest.mark.parametrize("password", ["se@x/cret", "12/cret", "se@x/?a=cret", "se@x?cret"])
def test_a_password_that_would_pass_for_a_host_is_refused_unseen(password):
    with pytest.raises(UsageError, match="percent-encode") as raised:
        load(uri=f"mongodb://ann:{password}@db/?w=1")
    assert "cret" not in str(raised.value)
    assert load(uri="mongodb://ann:secret@db/?appName=a@b").mongo.uri
