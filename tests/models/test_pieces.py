import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.models.pieces import Limits, pieces_of


@given(
    lengths=st.lists(st.integers(0, 90), min_size=1, max_size=60),
    limits=st.builds(
        Limits, st.integers(1, 400), st.integers(0, 20), st.sampled_from([0, 0.15]), st.just(1)
    ),
)
def test_pieces_hold_every_text_once_within_their_limits(lengths, limits):
    texts = [np.arange(n, n + length, dtype=np.int32) for n, length in enumerate(lengths)]
    seen = []
    for places, (ids, mask) in pieces_of([text.tobytes() for text in texts], limits):
        seen += places.tolist()
        for at, row, used in zip(places, ids, mask, strict=True):
            assert row[: used.sum()].tolist() == texts[at].tolist()
        padding, real = mask.size - mask.sum(), mask.sum()
        allowed = max(limits.padding_tokens, limits.padding_share * real)
        assert len(places) == 1 or (mask.size <= limits.tokens and padding <= allowed)
    assert sorted(seen) == list(range(len(texts)))
