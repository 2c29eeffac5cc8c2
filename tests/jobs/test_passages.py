"""How `embed` splits a long text."""

import itertools
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from pipeline.jobs.embed import Embed
from tests.jobs import tiny

PIECES = [
    "tea",
    "kettles",
    "boiling",
    "Größe",
    "東京",
    "🙂",
    " ",
    " ",
    ". ",
    "。",
    "\n",
    "\n\n",
    "\0",
]


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([" tea kettles boiling"], trainer)
    return tokenizer


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("tokenizer") for _ in range(2)]
    for folder, tokenizer in zip(folders, (tiny.wordpiece(), byte_level()), strict=True):
        tiny.save_model(folder, vocab_size=512)
        tiny.save_tokenizer(folder, tokenizer)
    return list(map(str, folders))


@given(
    text=st.lists(st.sampled_from(PIECES), max_size=60).map("".join),
    kind=st.sampled_from([0, 1]),
    most=st.integers(12, 30),
    overlap=st.integers(0, 4),
)
def test_passages_fit_and_cover_the_text_in_order(folders, text, kind, most, overlap):
    options = {"model": folders[kind], "prefix": "a "}
    job = Embed(**options, passage_tokens=most, passage_overlap=overlap)
    items = list(job.preprocess({"text": text}))
    parts = [item["fields"] for item in items]
    assert all(job.length(item) <= most for item in items)
    assert all(part["text"] == text[part["start"] : part["end"]] for part in parts)
    alone = tiny.tokens_of(Embed(**options), [part["text"] for part in parts])
    assert [item["tokens"] for item in items] == alone
    covered = {at for part in parts for at in range(part["start"], part["end"])}
    assert all(at in covered or each.isspace() for at, each in enumerate(text))
    assert len(parts) == 1 or all(part["text"] for part in parts)
    for before, after in itertools.pairwise(parts):
        assert before["end"] <= (after["end"] if overlap else after["start"])


@pytest.mark.parametrize(
    ("text", "overlap", "passages"),
    [
        ("", 0, [""]),
        (" a b. c d.\n\ne f. g h. ", 0, ["a b. c d.", "e f. g h."]),
        ("a.\n\nb c d. e f g h i", 0, ["a.\n\nb c d.", "e f g h i"]),
        ("a! b c d e f g h i j.", 0, ["a!", "b c d e f g h i j."]),
        ("甲乙丙丁。戊己庚辛壬癸。", 0, ["甲乙丙丁。", "戊己庚辛壬癸。"]),
        ("甲乙丙丁。戊己庚辛壬癸。", 2, ["甲乙丙丁。", "丁。戊己庚辛壬癸。"]),
        ("a b c d.\n\n# e\n\nf g h i.", 0, ["a b c d.", "# e\n\nf g h i."]),
        ("| a. b. c |\n| d. e |", 0, ["| a. b. c |", "| d. e |"]),
    ],
)
def test_a_passage_ends_at_the_best_break(folders, text, overlap, passages):
    job = Embed(model=folders[0], passage_tokens=12, passage_overlap=overlap)
    assert [item["fields"]["text"] for item in job.preprocess({"text": text})] == passages


@pytest.mark.parametrize("ending", [". ", " ", ".\n\n"])
def test_an_edit_leaves_distant_passages_as_they_were(folders, ending):
    job, chance = Embed(model=folders[0], passage_tokens=60), random.Random(0)
    sentences = [f"{text} {n}{ending}" for n, text in enumerate(tiny.texts(600, 12))]

    def passages(sentences):
        return {item["fields"]["text"] for item in job.preprocess({"text": "".join(sentences)})}

    before, counts = passages(sentences), []
    for at in chance.sample(range(600), 20):
        counts.append(len(passages([*sentences[:at], f"tea{ending}", *sentences[at:]]) - before))
    assert len(before) > 100 and statistics.median(counts) <= 2 and max(counts) <= 6


@pytest.mark.parametrize(
    ("record", "options", "kept"),
    [
        ({"id": 1, "body": "tea"}, {"text": "body"}, {"id": 1}),
        (
            {"id": 1, "post": {"body": "tea", "by": 2}},
            {"text": "post.body", "keep": ["post"]},
            {"post": {"by": 2}},
        ),
        ({"pages": ["x", "tea"]}, {"text": "pages.1"}, {"pages": ["x"]}),
        ({"a.b": "tea", "a": 1}, {"text": "a.b"}, {"a": 1}),
    ],
)
def test_a_part_has_the_kept_fields_but_not_the_whole_text(folders, record, options, kept):
    before = repr(record)
    [item] = Embed(model=folders[0], passage_tokens=9, **options).preprocess(record)
    assert item["fields"] == {**kept, "text": "tea", "start": 0, "end": 3}
    assert repr(record) == before
