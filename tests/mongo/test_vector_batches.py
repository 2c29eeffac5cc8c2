import bson
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pipeline.mongo.values import BsonEncoder
from pipeline.mongo.vector_batches import VectorBatch

IDS = st.integers(-(2**40), 2**40) | st.text("aé") | st.binary() | st.builds(dict, key=st.text("b"))
ROWS = st.lists(st.floats(width=32, allow_nan=False), min_size=3, max_size=3)
PRINTS = st.binary(min_size=16, max_size=16)
ODDITIES = {
    "none": lambda document: None,
    "no vector": lambda document: document.pop("v"),
    "a list": lambda document: document.update(v=document["v"].tolist()),
    "the vector last": lambda document: document.update(v=document.pop("v")),
    "other options": lambda document: document["_pipeline"]["embed"].update(opts=b"other"),
    "another mark": lambda document: document["_pipeline"].update(other={"fp": b""}),
}


@given(
    st.lists(st.tuples(IDS, ROWS, PRINTS), min_size=2, max_size=5),
    st.sampled_from(list(ODDITIES)),
    st.integers(0, 1),
)
def test_cutting_numbers_out_gives_what_decoding_would_and_hides_no_oddity(rows, oddity, odd):
    documents = [
        {"_id": key, "v": np.array(row, "f4"), "_pipeline": {"embed": {"opts": b"these", "fp": fp}}}
        for key, row, fp in rows
    ]
    ODDITIES[oddity](documents[odd])
    data = b"".join(map(BsonEncoder("binary").encode, documents))
    batch = VectorBatch(data, "v", 3, bson.DEFAULT_CODEC_OPTIONS)
    np.testing.assert_array_equal(batch.rows, [each.get("v", [np.nan] * 3) for each in documents])
    assert [batch.document(row)["_id"] for row in range(len(rows))] == [key for key, _, _ in rows]
    assert batch.kinds == bson.decode_all(data)[: 1 if oddity == "none" else None]
