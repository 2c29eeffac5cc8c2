"""Decides which results belong to a source, and whether too many would be removed. No I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from pipeline.protocol.orders import Share, Standing

ALWAYS_REMOVED = 100  # So few removals are more likely an edit than an accident.


class Judgement(NamedTuple):
    sources: frozenset[bytes]  # The source that is synced, and those that it has inherited.
    results: int  # How many results those sources have.
    gone: int  # How many of those results have lost their records.
    is_refused: bool


def judge(shares: Mapping[bytes, Share], standing: Standing, most_fraction: float) -> Judgement:
    """The shares are counted before the pass writes anything."""
    own = {
        source: share
        for source, share in shares.items()
        if source in standing.sources or is_inherited(share)
    }
    gone = sum(share.gone for share in own.values())
    results = sum(share.results for share in own.values())
    if standing.results_when_refused is not None:
        # What a refused pass has stored must not make the same removal look smaller next time.
        results = min(results, standing.results_when_refused)
    floor = 0 if standing.is_filter_changed else ALWAYS_REMOVED
    is_refused = most_fraction < 1 and gone > max(floor, most_fraction * results)
    return Judgement(frozenset([standing.stamp.source, *own]), results, gone, is_refused)


def is_inherited(share: Share) -> bool:
    """A folder that has moved, or today's snapshot, holds most of the keys that the old one had."""
    return share.gone < share.results / 2
