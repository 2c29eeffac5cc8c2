from types import SimpleNamespace

import pytest

from pipeline.inputs.sieve import without_unchanged
from pipeline.mongo.reading import encoded
from pipeline.records.identity import fingerprint, mixed


@pytest.mark.parametrize("hidden", [b"", b"state"])
def test_only_documents_that_are_surely_unchanged_are_taken_out(hidden):
    info = SimpleNamespace(name="job", salt=b"salt", hidden_state=hidden)

    def stored(id, job="job", version=1, salt=b"salt"):
        record = {"_id": id, "text": "tea"}
        [own] = mixed(hidden, [fingerprint(salt + encoded(record))])
        return {**record, "_pipeline": {job: {"v": version, "fp": own, "fields": ["loud"]}}}

    doubtful = [
        {**stored(1), "text": "tee"},
        {**stored(2), "later": 1},
        {**stored(3), "_id": 4},
        {"_id": 5},
        stored(6, job="jot"),
        stored(7, version=2),
        stored(8, salt=b"other"),
    ]
    page = [stored(0), *doubtful, stored("x" * 300), stored("last")]
    left = b"".join(map(encoded, [*doubtful, stored("last")]))
    assert without_unchanged(info, b"".join(map(encoded, page))) == (left, 2)
    assert without_unchanged(info, data := b"".join(map(encoded, page[4:]))) == (data, 0)
