"""The word cache gives exactly the tokens of the tokenizers library."""

from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors

from pipeline.jobs.embed import Embed
from pipeline.models import wordpiece
from pipeline.models.wordpiece import WordCache, tokenizing_with
from tests.jobs import tiny

SCRIPTS = "abcAZ09éÉßẞİıǅ ΟΣσςά жЖй שָׁל مَرح नमस्ते ก็ไทย 한국ᄒ 東京豈 かガｶ ﬁ①Ａ 🙂👩‍👧 .,#'-[]¿"
ODD = (
    "\t\n\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u2003\u2028\u3000\0\x7f\xad\u200b\ufeff\ufffd\u0301\u0327"
)
ADDED = [
    AddedToken("<Tea>", normalized=True),
    AddedToken("ab", single_word=True),
    AddedToken("<l>", lstrip=True, normalized=False),
    AddedToken("<r>", rstrip=True, special=True),
]
FRAGMENTS = [*tiny.SPECIAL, *tiny.WORDS, *(each.content for each in ADDED), "[sep]", "<tea>"]
PIECE = st.one_of(
    st.just(" "),
    st.sampled_from([*FRAGMENTS, "a" * 12, "b" * 45]),
    st.sampled_from(ODD),
    st.text(SCRIPTS, max_size=5),
    st.text(max_size=3),
)
TEXTS = st.lists(st.lists(PIECE, max_size=25).map("".join), min_size=1, max_size=4)


def assert_cached_and_equal(tokenize, tokenizer, texts):
    assert isinstance(tokenize.__self__, WordCache)
    expected = [array("i", tokenizer.encode(text).ids).tobytes() for text in texts]
    assert tokenize(texts) == tokenize(texts) == expected


@settings(max_examples=300)
@given(
    TEXTS,
    st.fixed_dictionaries(
        dict.fromkeys(("clean_text", "handle_chinese_chars", "lowercase"), st.booleans())
        | {"strip_accents": st.sampled_from([None, True, False])}
    ),
    st.sampled_from(["left", "right"]),
    st.sampled_from([3, 8, 500]),
    st.sampled_from(["[CLS] $A [SEP]", "$A [SEP] [CLS]", "$A"]),
)
def test_any_text_gets_the_librarys_tokens(texts, normalizing, side, most, template):
    letters = SCRIPTS + normalizers.BertNormalizer().normalize_str(SCRIPTS) + ODD
    tokenizer = tiny.wordpiece(letters, **normalizing)
    ends = [("[CLS]", 2), ("[SEP]", 3)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=ends)
    tokenizer.add_tokens(ADDED)
    tokenizer.enable_truncation(most, direction=side)
    assert_cached_and_equal(tokenizing_with(tokenizer), tokenizer, texts)


@pytest.fixture(scope="module")
def minilm():
    return Embed()


@given(texts=TEXTS)
def test_so_it_does_with_the_default_models_vocabulary(minilm, texts):
    assert_cached_and_equal(
        minilm.__built_in__.text_inputs._tokenize,
        minilm.__built_in__.hub_model.tokenizer,
        [*texts, texts[0] * 100],
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: tokenizer.add_tokens(["the tea"]),
        lambda tokenizer: tokenizer.add_tokens(["東京"]),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Replace("e t", "et")),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", pre_tokenizers.Metaspace()),
        lambda tokenizer: setattr(tokenizer, "model", models.WordLevel({"tea": 0}, "tea")),
    ],
)
def test_a_tokenizer_that_may_look_across_spaces_keeps_the_librarys_path(change):
    tokenizer = tiny.wordpiece()
    tokenizer.enable_truncation(50)
    change(tokenizer)
    tokenize = tokenizing_with(tokenizer)
    assert not hasattr(tokenize, "__self__")
    assert tokenize(["the tea"]) == [array("i", tokenizer.encode("the tea").ids).tobytes()]


def test_the_cache_holds_few_words_and_no_long_ones(monkeypatch):
    monkeypatch.setattr(wordpiece, "_MOST_WORDS", 10)
    tokenizer = tiny.wordpiece()
    tokenizer.enable_truncation(500)
    tokenize = tokenizing_with(tokenizer)
    assert_cached_and_equal(tokenize, tokenizer, [" ".join(map(str, range(99))), "x" * 41])
    assert 0 < len(tokenize.__self__) <= 10 and "x" * 41 not in tokenize.__self__
