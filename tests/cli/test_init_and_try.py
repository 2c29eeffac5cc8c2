"""A newcomer's first commands, as real processes."""

import pytest

BOTH = pytest.mark.parametrize("command", ["try", "run"])


def test_the_starter_is_tried_edited_run_and_exported(project):
    (project.folder / "config.toml").unlink()
    assert "pipeline try sample.jsonl" in project.cli("init", ".").stdout
    tried = project.cli("try", "sample.jsonl", "--limit", "2", "--json").lines
    assert [each["line"] for each in tried] == [1, 2]
    stages = [step["stage"] for step in tried[0]["stages"]]
    assert stages == ["input", "preprocess", "lookup", "infer", "write"]
    assert "'kettle'" in tried[0]["stages"][2]["output"]
    assert project.stored() == []

    job = project.folder / "job.py"
    job.write_text(job.read_text().replace("long_words: int = 5", "long_words: int = 8"))
    assert project.cli("run", "sample.jsonl", "--json").counts == {"stored": 5}
    assert [each["long_words"] for each in project.cli("export").lines] == [1, 0, 3, 0, 0]

    assert "nothing was written" in project.cli("init", ".", status=2).stderr
    assert "int = 8" in job.read_text()


def test_try_shows_parts_drops_and_failures_and_keeps_the_jobs_printing_off_stdout(project):
    project.job("""
        class Mine(Job):
            def preprocess(self, record):
                print("from Python")
                os.write(1, b"from a library\\n")
                if record["id"] == 3:
                    raise SystemExit("gone")
                yield from [{}] * {0: 2, 1: 0}[record["id"]]
            def write(self, db, documents):
                note("written")
    """)
    records = project.records(4).read_text() + "{broken\n"
    tried = project.cli("try", "-", "--json", stdin=records, status=1)
    parts, dropped, raised, exited, broken = (each["stages"] for each in tried.lines)
    assert parts[1]["output"].startswith("2 parts: ")
    assert dropped[-1]["output"] == "dropped"
    assert raised[-1]["error"].startswith("KeyError")
    assert exited[-1]["error"] == "SystemExit: gone"
    assert [step["stage"] for step in broken] == ["input"]
    assert "from Python\nfrom a library" in tried.stderr
    assert project.notes("written") == []


def test_breakpoint_stops_in_the_hook_and_quitting_ends_the_command(project):
    project.job("""
        class Mine(Job):
            def infer(self, items):
                breakpoint()
                return items
    """)
    project.environment.pop("PYTHONBREAKPOINT", None)
    typed = "!items[0]['seen'] = 6 * 7\ncontinue\nquit\n"
    tried = project.cli("try", project.records(3), stdin=typed, status=130)
    assert "(Pdb)" in tried.stderr
    assert "{'id': 0, 'seen': 42}" in tried.stdout
    assert "line 2" not in tried.stdout


@BOTH
def test_a_misspelt_hook_is_refused(project, command):
    project.job("""
        class Mine(Job):
            def pre_process(self, record): ...
    """)
    assert "the hook preprocess?" in project.cli(command, project.records(1), status=2).stderr


def failure_of(project, command, *flags):
    finished = project.cli(command, "input.jsonl", "--json", *flags, status=1)
    return (project.failures() if command == "run" else finished.json["stages"])[-1]["error"]


@BOTH
def test_an_item_that_cannot_be_pickled_names_its_field(project, command):
    project.job("""
        import threading
        class Mine(Job):
            def preprocess(self, record):
                return {"id": record["id"], "guard": threading.Lock()}
            def infer(self, items):
                return items
    """)
    project.records(1)
    assert "cannot be pickled (in 'guard')" in failure_of(project, command)


@BOTH
def test_a_missing_text_field_names_the_option_and_the_nearest_field(project, command):
    pytest.importorskip("tokenizers")
    project.job("""
        from pipeline.jobs.embed import Embed
        class Mine(Embed):
            pass
    """)
    project.records([{"Text": "tea"}])
    assert "--option text=FIELD. Did you mean 'Text'?" in failure_of(project, command)


@BOTH
@pytest.mark.parametrize("job", ["embed", "job.py"])
def test_a_missing_extra_says_how_to_install_it(project, command, job):
    project.job("import torch")
    # Python's own way to make a module absent, in the command and in all its workers.
    site = project.write("site/sitecustomize.py", "import sys\nsys.modules['torch'] = None")
    project.environment["PYTHONPATH"] += f":{site.parent}"
    project.records([{"text": "tea"}])
    assert ".[torch]" in project.cli(command, "input.jsonl", "--job", job, status=2).stderr


def test_try_keeps_the_stages_apart_as_a_run_does_and_prints_in_any_locale(project):
    project.job("""
        class Results(Job):
            def _prepare(self, record):
                return record

            _embeds = _hooks = _reads = _folder = 7

            def load_model(self, device):
                return len

            def preprocess(self, record):
                return {"n": self.model("")} if "model" in record else self._prepare(record)

            def infer(self, items):
                return [{"folder": self._folder, **item} for item in items]

        job = Results()
    """)
    project.records([{"text": "café"}, {"model": 1}])
    project.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    shown = project.cli("try", "input.jsonl", status=1).stdout
    assert r"{'folder': 7, 'text': 'caf\xe9'}" in shown and "has no attribute 'model'" in shown
    assert project.run(status=1).counts == {"stored": 1, "failed": 1}
