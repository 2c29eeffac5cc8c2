import pytest

# A text of "drop" is dropped, "fail" fails without the file "mended", and "gate" waits for "go".
JOB = """
    class Results(Job):
        {attributes}

        def preprocess(self, record):
            if record["text"] == "fail" and not (HERE / "mended").exists():
                raise ValueError("planted")
            if "|" in record["text"]:
                return ({{"text": part}} for part in record["text"].split("|"))
            return None if record["text"] == "drop" else record

        def infer(self, items):
            note("inferred", "\\n".join(item["text"] for item in items))
            if any(item["text"] == "gate" for item in items):
                note("gate")
                wait_for_file("go")
            return [{{"loud": item["text"].upper()}} for item in items]
"""
IN_PLACE = "--from", "articles", "--in-place"


def once(project, *flags, command="run", status=0):
    words = ("sync", "--once") if command == "sync" else (command,)
    return project.cli(*words, "--json", *(flags or ("--from", "articles")), status=status)


def synced(project, *flags, status=0):
    return once(project, *flags, command="sync", status=status)


def loud(project, collection="results"):
    return {repr(each["_id"]): each.get("loud") for each in project.stored(collection)}


def texts(*texts):
    return [{"_id": n, "text": text} for n, text in enumerate(texts)]


@pytest.fixture
def project(project):
    project.environment["PIPELINE_DEVICE__USE"] = "cpu"
    project.job(JOB.format(attributes=""))
    return project


@pytest.fixture
def follow(project, service):
    project.job(JOB.format(attributes=""))
    return lambda *flags: service.start(*(flags or ("--from", "articles")), command="sync")


@pytest.fixture(params=["stream", "rescan"])
def mode(request, project):
    """Runs the test on a replica set, and on a standalone."""
    if request.param == "rescan":
        project.environment["PIPELINE_SYNC__RESCAN_SECONDS"] = "0.2"
    else:
        project.use_server(request.getfixturevalue("replica_set"))
    return request.param
