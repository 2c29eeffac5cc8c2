"""Works out the keys and fingerprints of a block's records."""

import contextlib
import operator
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from pipeline.core.errors import BadRecord, describe
from pipeline.definition.spec import JobInfo
from pipeline.inputs.records import DEEPEST, checked, parse_all, too_large
from pipeline.inputs.staging import Index, unpacked
from pipeline.records.codec import canonical, canonical_json, canonical_plain
from pipeline.records.identity import DIGEST_BYTES, fingerprint, key_maker, keys_of
from pipeline.records.plain import all_are, is_plain


def index_of(packed: list[Any], info: JobInfo, limit: int) -> Index:
    with contextlib.suppress(Exception):  # The slow path finds the bad record, and says why.
        if index := _all_at_once(packed, info, limit):
            return index
    return one_by_one(packed, info, limit, {}, lambda number: None)


def ascending_span(keys: list[Any]) -> tuple[Any, Any] | None:
    """The first and the last key, if the keys strictly ascend, which means that none repeats."""
    ordered = (all_are(keys, int) or all_are(keys, str)) and all(map(operator.lt, keys, keys[1:]))
    return (keys[0], keys[-1]) if ordered else None


def _all_at_once(packed: list[Any], info: JobInfo, limit: int) -> Index | None:
    texts = all_are(packed, str)
    records: list[Any] = parse_all(packed) if texts else list(map(unpacked, packed))
    # A Python caller's record may contain itself, so the check is limited in breadth too.
    if not (all_are(records, dict) and is_plain(records, DEEPEST, most_per_level=2**21)):
        return None
    encoded = list(map(canonical_plain, records))
    if not texts and max(map(len, encoded)) > limit:
        return None
    salt = info.salt
    fingerprints = [fingerprint(salt + each) for each in encoded]
    return Index(keys_of(records, encoded, info.key), fingerprints, {})


def one_by_one(
    packed: list[Any],
    info: JobInfo,
    limit: int,
    broken: dict[int, str],
    before: Callable[[int], None],
) -> Index:
    make_key = key_maker(info.key)
    index = Index([], [], {})
    keys, fingerprints, errors, _ = index
    for number, raw in enumerate(packed):
        try:
            if number in broken:
                raise BadRecord(broken[number])
            before(number)
            record, is_json = checked(unpacked(raw))
            encoded = canonical_json(record) if is_json else canonical(record)
            if len(encoded) > limit and type(raw) is not str:
                raise BadRecord(too_large(limit))
            keys.append(make_key(record, encoded))
            fingerprints.append(fingerprint(info.salt + encoded + getattr(record, "content", b"")))
        except Exception as error:
            errors[number] = describe(error)
            keys.append(None)
            fingerprints.append(sha256(ascii(raw).encode()).digest()[:DIGEST_BYTES])
    return index
