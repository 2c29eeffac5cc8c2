"""Finds the best results that match a filter, from scores in memory and few reads of MongoDB."""

import contextlib
import math
import re
from collections import Counter
from functools import partial

from pymongo.errors import ExecutionTimeout

from pipeline.mongo.nearest import StoredVectors
from pipeline.mongo.vector_batches import Array, Document, as_matrix, cosines
from pipeline.records.identity import comparable
from pipeline.service.searches.matrix import NO_SCORE, Matrix, best_rows

_SPARE = 4  # Scores in float32 may swap near equals at the end of the list.
_FIRST_TRIED, _MOST_TRIED = 128, 4096
_QUICK_MS = 3
_TIMES_WORTH_LISTING = 3
_MOST_COUNTED = 1024
# With these, a document may start to match without having changed.
_VARYING = re.compile(r"\$\$(NOW|CLUSTER_TIME)|\$rand|\$sampleRate")


class Candidates:
    """A wide filter is tried on the best rows. For a narrow one, MongoDB lists what matches."""

    def __init__(self) -> None:
        self._narrow_uses: Counter[str] = Counter()

    def nearest(
        self, matrix: Matrix, stored: StoredVectors, vector: Array, limit: int, where: str
    ) -> list[tuple[float, Document]]:
        """The best first, each with the exact cosine of its vector as it is stored now.

        `where` is the text of the filter that `stored` has, or "" if it has none.
        """
        scores, wanted = matrix.scores(vector), limit + _SPARE
        if where and (known := matrix.ruled_out(where)) is not None:
            _rule_out(scores, known)
        while True:
            if where:
                rows = self._matching(matrix, stored, scores, wanted, where)
            else:
                rows = best_rows(scores, wanted)
            ids = list({comparable(matrix.ids[row]): matrix.ids[row] for row in rows}.values())
            documents = [x for x in stored.fetch(ids) if x and not stored.is_of_another(x)]
            if len(documents) >= limit or len(rows) < wanted:
                break
            wanted *= 4  # Some have just been removed or changed.
        vectors = as_matrix([each.get(stored.field) for each in documents], len(vector))
        scored = zip(cosines(vectors, vector).tolist(), documents, strict=True)
        return sorted((x for x in scored if math.isfinite(x[0])), key=lambda x: -x[0])[:limit]

    def _matching(
        self, matrix: Matrix, stored: StoredVectors, scores: Array, wanted: int, where: str
    ) -> list[int]:
        def by_listing(most_ms: int | None) -> list[int]:
            listing = partial(stored.matching_ids, most_ms=most_ms)
            name = None if _VARYING.search(where) else where
            _rule_out(scores, matrix.rule_out_all_but(listing, name))
            return best_rows(scores, wanted)

        best, tried = best_rows(scores, max(_MOST_TRIED, wanted)), 0
        found: list[int] = []
        count = max(_FIRST_TRIED, wanted)
        while tried < len(best):
            rows, is_first = best[tried : tried + count], not tried
            matching = set(map(comparable, stored.matching_ids([matrix.ids[x] for x in rows])))
            found += [row for row in rows if comparable(matrix.ids[row]) in matching]
            tried += len(rows)
            if len(found) >= wanted or tried == len(best) < _MOST_TRIED:
                return found[:wanted]
            if is_first and self._is_used_often(where):
                break
            if is_first and not found:
                with contextlib.suppress(ExecutionTimeout):  # It is quick only with an index.
                    return by_listing(_QUICK_MS)
            count = math.ceil(1.3 * (wanted - len(found)) * tried / (len(found) + 1))
        return by_listing(None) if best else []

    def _is_used_often(self, where: str) -> bool:
        """Then one slow listing, which is remembered, costs less than trying rows each time."""
        if len(self._narrow_uses) > _MOST_COUNTED:
            self._narrow_uses.clear()
        self._narrow_uses[where] += not _VARYING.search(where)
        if is_often := self._narrow_uses[where] >= _TIMES_WORTH_LISTING:
            del self._narrow_uses[where]
        return is_often


def _rule_out(scores: Array, mask: Array) -> None:
    count = min(len(scores), len(mask))
    scores[:count][mask[:count]] = NO_SCORE
