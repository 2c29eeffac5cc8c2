"""What every sink does."""

from collections.abc import Iterable, Mapping
from typing import Any

from pipeline.core.errors import BadRecord
from pipeline.definition.spec import JobInfo
from pipeline.mongo.bulk import Bulk
from pipeline.mongo.documents import MODEL_INPUT, MODEL_OUTPUT, Part, common_mark
from pipeline.mongo.stored_results import model_output, output_digest
from pipeline.mongo.values import BsonEncoder
from pipeline.protocol.orders import Stamp
from pipeline.records.chunk import Chunk
from pipeline.records.identity import NO_DIGEST

_NO_STAMP = Stamp()


class Sink:
    """Results are encoded as their hook hands them over, and written later by the write stage."""

    def __init__(self, info: JobInfo, stamp: Stamp = _NO_STAMP) -> None:
        self.info = info
        self.encoder = BsonEncoder(info.vectors)
        self.mark = common_mark(info, stamp)
        self.unset_fields: set[str] = set()  # Fields that a merge had set, and has now removed.

    def encode(
        self, result: Any, key: Any, fingerprint: bytes, part: Part | None, digest: bytes = b""
    ) -> bytes:
        """Raises BadRecord for a result that cannot be stored. `digest` is of the model's input."""
        raise NotImplementedError

    def encode_all(
        self,
        results: list[Any],
        keys: Iterable[Any],
        fingerprints: Iterable[bytes],
        digests: list[bytes],
    ) -> list[bytes] | None:
        """`encode` for many whole records. None if they must go one by one."""
        return None

    def for_reuse(self, result: Any, digest: bytes) -> dict[str, bytes]:
        """What a mark needs so that its result can be reused."""
        if digest in (b"", NO_DIGEST):
            return {}
        output = model_output(self.info, result)
        return {MODEL_INPUT: digest, MODEL_OUTPUT: output_digest(self.encoder, output)}

    def column(self, column: Any) -> Iterable[Any]:
        """The values that a column of results gives its rows."""
        return self.encoder.column(column)

    def write(self, bulk: Bulk, chunk: Chunk) -> Mapping[int, str | None]:
        """Returns the errors by the records' indices. None means that the document was deleted.

        It is safe to repeat.
        """
        raise NotImplementedError


def check_is_dict(result: Any) -> None:
    if not isinstance(result, Mapping):
        raise BadRecord(
            f"A result must be a dict, not {type(result).__name__}. "
            'Wrap the value, as in {"value": value}.'
        )


def check_names(names: Iterable[Any], merging: bool) -> None:
    for name in names:
        if isinstance(name, str) and name.startswith("$"):
            raise BadRecord(f"Cannot store the field {name!r}: its name starts with $.")
        if merging and isinstance(name, str) and ("." in name or not name):
            raise BadRecord(f"Cannot merge the field {name!r}: its name is empty or has a dot.")


def have_sound_names(results: list[Any], merging: bool) -> bool:
    if not {dict}.issuperset(map(type, results)):
        return False
    try:
        check_names(set().union(*results), merging)
    except BadRecord:
        return False
    return True
