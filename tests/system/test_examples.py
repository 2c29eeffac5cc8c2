"""Each example, run as docs/examples.md says."""

import json
import shutil
import sys

import numpy as np
import pytest

from pipeline.jobs.embed import Embed
from tests.support.project import ROOT

EXAMPLES = ROOT / "examples"


def run(project, source, job):
    flags = "--job", EXAMPLES / job, "--set", "device.use=cpu", "--json"
    return project.cli("run", EXAMPLES / source, *flags).counts


def records(name):
    return [json.loads(line) for line in (EXAMPLES / name).read_bytes().splitlines()]


def distance_from_torch(documents):
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(Embed.model, device="cpu")
    vectors = [each["embedding"].as_vector().data for each in documents]
    return np.abs(encoder.encode([each["text"] for each in documents]) - vectors).max()


def test_the_loop_stores_the_same_before_and_after(project, mongod):
    project.environment |= {"SHOP_URI": mongod.uri, "SHOP_DATABASE": project.db.name}
    project.db.past_orders.insert_many([{"customer": "c-17"}, {"customer": "c-17"}])
    script = EXAMPLES / "loop/before.py"
    project.spawn(sys.executable, script, EXAMPLES / "loop/orders.jsonl").finish()
    before = project.stored("risks")
    project.db.risks.drop()
    assert run(project, "loop/orders.jsonl", "loop/after.py") == {"stored": 4}
    assert project.stored("risks") == before and len(before) == 4


@pytest.mark.slow
def test_reviews_keep_their_fields_and_gain_a_verdict(project):
    assert run(project, "reviews/reviews.jsonl", "reviews/job.py") == {"stored": 5}
    stored = project.stored("reviews")
    assert [each.pop("escalate_to") for each in stored] == [None, "kitchen", "outdoors", None, None]
    assert [each.pop("negative") > 0.5 for each in stored] == [False, True, True, False, True]
    assert stored == records("reviews/reviews.jsonl")


def test_passages_cover_their_documents_and_are_embedded(project):
    assert run(project, "passages/documents.jsonl", "passages/job.py") == {"stored": 3}
    stored = project.stored("passages")
    for document in records("passages/documents.jsonl"):
        parts = [each["text"].split() for each in stored if each["_id"]["key"] == document["title"]]
        assert max(map(len, parts)) <= 40
        joined = parts[0] + [word for part in parts[1:] for word in part[10:]]
        assert joined == document["text"].split()
    assert distance_from_torch(stored) < 1e-4


def test_photos_are_recognised(project):
    project.spawn(sys.executable, EXAMPLES / "photos/draw.py", "album").finish()
    assert run(project, project.folder / "album/photos.jsonl", "photos/job.py") == {"stored": 2}
    clock, light = project.stored("photos")
    assert "clock" in clock["label"] and "traffic light" in light["label"]
    assert clock["caption"] == "Ten past ten" and 0 < clock["score"] <= 1


def test_the_corpus_can_be_decoded_from_its_tokens(project):
    from tokenizers import Tokenizer

    counts = run(project, "corpus/corpus.txt", "corpus/job.py")
    assert counts == {"stored": 4, "dropped": 1, "duplicate": 1}
    decode = Tokenizer.from_pretrained("openai-community/gpt2").decode
    texts = {decode(np.frombuffer(each["tokens"], "<u2")) for each in project.stored("tokens")}
    assert texts == set((EXAMPLES / "corpus/corpus.txt").read_text().splitlines()) - {"Page 2"}


@pytest.mark.slow
def test_the_keras_model_gives_torchs_vectors(project):
    assert run(project, "keras_minilm/texts.jsonl", "keras_minilm/job.py") == {"stored": 3}
    assert distance_from_torch(project.stored("kerasminilm")) < 1e-3


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="It needs espeak-ng, to make speech.")
@pytest.mark.slow
def test_recordings_are_transcribed_and_can_be_searched(project):
    project.environment["PIPELINE_DEVICE__USE"] = "cpu"
    (project.folder / "recordings").mkdir()
    said = {"a": "The weather will be cold tomorrow.", "b": "I would like a cup of coffee."}
    for name, text in said.items():
        project.spawn("espeak-ng", "-s", "130", "-w", f"recordings/{name}.wav", text).finish()
    files = "recordings", "--files", "**/*.{wav,flac,mp3,ogg}"
    project.cli("sync", "--once", *files, "--job", EXAMPLES / "audio/job.py")
    source = "--from", "transcripts", "--in-place"
    project.cli("sync", "--once", *source, "--job", "embed", "--after", "transcribe")
    best = project.cli("search", "a hot drink", "--limit", "1", "--json").json["document"]
    assert best["path"] == "b.wav" and "coffee" in best["text"].lower()
