"""Finds a record's text: in one field, in several, or in its file."""

from collections import Counter
from typing import Any, TypeGuard

from pipeline.core.errors import BadRecord, suggestion
from pipeline.definition.job import Job
from pipeline.documents.readable import Readable
from pipeline.records.files import FileRecord
from pipeline.records.identity import MISSING, field
from pipeline.records.texts import has_nothing, paths_in, values_named

FILE_TEXT = "text"  # What a file's content is called, beside `path` and `size`.


def document_of(job: Job, record: FileRecord) -> Readable:
    from pipeline.documents.reading import read_document

    return read_document(record, job.path(record["path"]))


def is_only_its_file(record: dict[str, Any], names: str) -> TypeGuard[FileRecord]:
    """Whether the record's text is its file's content, and nothing else."""
    return isinstance(record, FileRecord) and not values_named(record, names)


def text_in(job: Job, record: dict[str, Any], names: str) -> str:
    """The texts that the option `text` names, joined by blank lines."""
    if type(text := record.get(names)) is str and text.isascii():
        return text
    if isinstance(record, FileRecord) and FILE_TEXT in paths_in(names) and FILE_TEXT not in record:
        record = {FILE_TEXT: document_of(job, record).whole, **record}
    if not (values := values_named(record, names)) and field(record, names) is MISSING:
        raise BadRecord(
            f"The record has no field {names!r}. Name the field that holds the text "
            f"with --option text=FIELD. {suggestion(names, map(str, record))}"
        )
    present = [each for each in values if each is not None]
    texts = [_as_text(each, names) for each in present or [field(record, paths_in(names)[0])]]
    return texts[0] if len(texts) == 1 else "\n\n".join(x for x in texts if not has_nothing(x))


def absent_fields(record: dict[str, Any], names: str) -> Counter[str]:
    """A count for each of the fields that the record lacks, by which a misspelt one shows."""
    if field(record, names) is not MISSING:
        return Counter()
    paths = (x for x in paths_in(names) if x != FILE_TEXT or not isinstance(record, FileRecord))
    return Counter(path for path in paths if not values_named(record, path))


def _as_text(value: Any, names: str) -> str:
    if isinstance(value, bytes):  # Older Parquet writers do not mark text as such.
        value = value.decode()
    if not isinstance(value, str):
        shown = None if value is MISSING else value
        raise BadRecord(f"The field {names!r} holds {repr(shown)[:60]}, which is not text.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(
            f"The field {names!r} holds half of a surrogate pair, {value[error.start]!a}, "
            "as when text is cut in the middle of an emoji. Remove it, or export it whole."
        ) from None
    return value
