"""Finds the best results that match a filter, from scores in memory and few reads of MongoDB."""

import contextlib
import math
from typing import Any

import numpy
from pymongo.errors import ExecutionTimeout

from pipeline.mongo.nearest import StoredVectors
from pipeline.mongo.vector_batches import Array, Document, as_matrix, cosines
from pipeline.records.identity import comparable
from pipeline.service.searches.matrix import NO_SCORE, Matrix, best_rows

_SPARE = 4  # Scores in float32 may swap near equals at the end of the list.
_FIRST_TRIED, _MOST_TRIED = 128, 4096
_QUICK_MS = 3


def nearest(
    matrix: Matrix, stored: StoredVectors, vector: Array, limit: int, has_filter: bool
) -> list[tuple[float, Document]]:
    """The best first, each with the exact cosine of its vector as it is stored now."""
    scores, wanted = matrix.scores(vector), limit + _SPARE
    while True:
        rows = (
            _matching(matrix, stored, scores, wanted) if has_filter else best_rows(scores, wanted)
        )
        ids = list({comparable(matrix.ids[row]): matrix.ids[row] for row in rows}.values())
        documents = [each for each in stored.fetch(ids) if each and not stored.is_of_another(each)]
        if len(documents) >= limit or len(rows) < wanted:
            break
        wanted *= 4  # Some have just been removed or changed.
    vectors = as_matrix([each.get(stored.field) for each in documents], len(vector))
    scored = zip(cosines(vectors, vector).tolist(), documents, strict=True)
    return sorted((x for x in scored if math.isfinite(x[0])), key=lambda x: -x[0])[:limit]


def _matching(matrix: Matrix, stored: StoredVectors, scores: Array, wanted: int) -> list[int]:
    """A wide filter is tried on the best rows. For a narrow one, MongoDB lists what matches."""
    best, tried = best_rows(scores, max(_MOST_TRIED, wanted)), 0
    found: list[int] = []
    count = max(_FIRST_TRIED, wanted)
    while tried < len(best):
        rows, is_first = best[tried : tried + count], not tried
        ids = stored.matching_ids(among=[matrix.ids[row] for row in rows])
        matching = set(map(comparable, ids))
        found += [row for row in rows if comparable(matrix.ids[row]) in matching]
        tried += len(rows)
        if len(found) >= wanted or tried >= len(scores):
            return found[:wanted]
        if is_first and not found:
            with contextlib.suppress(ExecutionTimeout):  # It is quick only if it has an index.
                return _best_among(matrix, scores, stored.matching_ids(most_ms=_QUICK_MS), wanted)
        count = math.ceil(1.3 * (wanted - len(found)) * tried / (len(found) + 1))
    return _best_among(matrix, scores, stored.matching_ids(), wanted)


def _best_among(matrix: Matrix, scores: Array, ids: list[Any], wanted: int) -> list[int]:
    known = (matrix.rows.get(comparable(each), len(scores)) for each in ids)
    rows = [row for row in known if row < len(scores)]
    kept = numpy.full_like(scores, NO_SCORE)
    kept[rows] = scores[rows]
    return best_rows(kept, wanted)
