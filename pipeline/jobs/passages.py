"""Makes the passages of a record, for `embed` with `passage_tokens`."""

import bisect
import re
from collections.abc import Iterator
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.documents.readable import Readable, plain_lines
from pipeline.jobs.splitter import Splitter
from pipeline.models.card import HubModel


class Passages:
    def __init__(
        self, model: HubModel, tokenizer: Any, prefix: str, most: int, overlap: int
    ) -> None:
        """`tokenizer` must not truncate."""
        self._tokenizer, self._prefix, self._most, self._overlap = tokenizer, prefix, most, overlap
        self._added_tokens = model.card.added_tokens
        if most > (limit := model.card.most_tokens or most):
            raise UsageError(f"passage_tokens={most} is over the {limit} that the model reads.")
        self._plain = self._splitter("")
        if (room := self._plain.room) <= overlap:
            raise UsageError(
                f"passage_tokens={most} leaves no room for text: the special tokens, the prefix "
                f"and the overlap take {most - room + overlap}."
            )

    def fitted(self, context: str) -> str:
        """As much of it as leaves a passage half of its room."""
        offsets = self._tokenizer.encode(context, add_special_tokens=False).offsets
        most = (self._plain.room - self._overlap) // 2
        return context if len(offsets) <= most else context[: offsets[most][0]].rstrip()

    def of(self, document: Readable, heading: str, is_file: bool) -> Iterator[dict[str, Any]]:
        """Each passage's fields. It leaves room for `heading`, which the model reads before it."""
        splitter = self._splitter(heading) if heading else self._plain
        for first, last, page in document.sections:
            text = document.text[first:last]
            # A file is split as it would be with plain line ends, but offsets count its own.
            crlfs = [each.start() for each in re.finditer("\r\n", text)] if is_file else []
            shifts = [place - count for count, place in enumerate(crlfs)]
            for span in splitter.spans(plain_lines(text) if is_file else text):
                start, end = (first + at + bisect.bisect_left(shifts, at) for at in span)
                fields = {"text": document.text[start:end], "start": start, "end": end}
                yield fields if page is None else fields | {"page": page}

    def _splitter(self, heading: str) -> Splitter:
        def count(text: str) -> int:
            [tokens] = self._tokenizer.encode_batch_fast([self._prefix + heading + text])
            return len(tokens) + self._added_tokens

        return Splitter(self._tokenizer, count, self._most, self._overlap)
