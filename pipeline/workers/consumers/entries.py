"""Leads from a batch's entries back to the assignments that they came from."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from pipeline.policy.batching import Entry
from pipeline.workers.assignment import Assignment

assignment_of, _position_of = itemgetter(2), itemgetter(3)


def runs_of(entries: Sequence[Entry]) -> list[tuple[Assignment, Sequence[int]]]:
    runs = groupby(entries, assignment_of)
    return [(owner, _as_range(list(map(_position_of, run)))) for owner, run in runs]


def _as_range(positions: list[int]) -> Sequence[int]:
    whole = range(positions[0], positions[0] + len(positions))
    return whole if positions[-1] == whole[-1] and positions == list(whole) else positions


def fail_entry(entry: Entry, error: BaseException) -> None:
    assignment_of(entry).fail(_position_of(entry), error)


def hand_back(
    runs: list[tuple[Assignment, Sequence[int]]], fetched: list[Any], in_columns: bool
) -> None:
    start = 0
    for owner, run in runs:
        own = slice(start, start := start + len(run))
        if in_columns:
            owner.keep_columns(run, {name: column[own] for name, column in fetched[0].items()})
        else:
            owner.keep(run, fetched[own])
