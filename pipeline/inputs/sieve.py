"""Finds the unchanged in-place documents from their bytes, at a quarter of the cost of decoding.

Most documents end with the same bookkeeping, apart from the fingerprint. If the fingerprint is the
hash of the document without that ending, the result was made from this very record. Any other
document is left to be decoded.
"""

import struct

from bson.errors import InvalidBSON

from pipeline.definition.spec import JobInfo
from pipeline.mongo.documents import (
    BOOKKEEPING,
    FINGERPRINT,
    FORMAT,
    VERSION,
    is_of_revision,
    marks_in,
)
from pipeline.mongo.reading import decoded, encoded
from pipeline.records.identity import DIGEST_BYTES, fingerprint

_LENGTH = struct.Struct("<i")

Revisions = frozenset[bytes] | None


def without_unchanged(info: JobInfo, data: bytes, revisions: Revisions = None) -> tuple[bytes, int]:
    """Takes the unchanged documents out of a batch, except its last, and counts them."""
    first = data[: _LENGTH.unpack_from(data)[0]]
    if not (usual := _usual_ending(info.name, first, revisions)):
        return data, 0
    before, after = usual
    salt, hidden = info.salt, info.hidden_state
    ending_bytes = len(before) + DIGEST_BYTES + len(after)
    left, start, count = [], 0, 0
    while (end := start + _LENGTH.unpack_from(data, start)[0]) < len(data):
        cut = end - ending_bytes
        own = fingerprint(
            b"%b%b%b\0" % (salt, _LENGTH.pack(cut - start + 1), data[start + 4 : cut])
        )
        own = fingerprint(hidden + own) if hidden else own
        if cut > start and data[cut:end] == before + own + after:
            count += 1
        else:
            left.append(data[start:end])
        start = end
    return b"".join([*left, data[start:]]), count


def _usual_ending(job: str, first: bytes, revisions: Revisions) -> tuple[bytes, bytes] | None:
    """The first document's bookkeeping, as the bytes before and after the job's fingerprint."""
    try:
        document = decoded(first)
    except InvalidBSON:
        return None
    mark = marks_in(document).get(job, {})
    own = mark.get(FINGERPRINT)
    if mark.get(VERSION) != FORMAT or type(own) is not bytes or len(own) != DIGEST_BYTES:
        return None
    if not is_of_revision(mark, revisions):
        return None
    before, *after = encoded({BOOKKEEPING: document[BOOKKEEPING]})[4:].split(own)
    return (before, after[0]) if len(after) == 1 else None
