import pytest

from pipeline.mongo import changes
from pipeline.syncing import removal, state
from pipeline.syncing.holds import Holds
from pipeline.syncing.state import Event, Phase, SyncState
from tests.sync.simulation.episodes import DEEDS, run_until

STEPS = 100_000


def test_once_it_is_quiet_each_source_has_a_fresh_runs_results():
    _, dealt = run_until(STEPS)
    happened = {*DEEDS, "refusals", "resumed streams", "passes that stopped early"}
    assert happened <= {what for what, count in dealt.items() if count}


def by_fields_alone(event, watched, job, own, expected):
    return event["operationType"] != "update" or not own.intersection(event["set"])


def only_if_urgent(self, now, is_urgent=True, doubt=SyncState.doubt):
    if is_urgent:
        doubt(self, now)


FAULTS = {
    "every result of the job is the source's": (removal, "is_inherited", lambda share: True),
    "an application's save is taken for our write": (changes, "matters", by_fields_alone),
    "dropped results go unnoticed": (SyncState, "saw", lambda *_: False),
    "an emptied source owes no pass": (SyncState, "doubt", only_if_urgent),
    "a withheld pass is the last": (
        state,
        "TABLE",
        state.TABLE | {(Phase.CATCHING_UP, Event.PASS_FELL_SHORT): Phase.WHOLE},
    ),
    "a pass that stops early keeps its ids": (Holds, "let_go_of_all", lambda *_: None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_finds_a_fault_that_is_put_back(monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(AssertionError, match=r"another's result|work is owed|not a fresh run's"):
        run_until(STEPS)
