from hypothesis import given
from hypothesis import strategies as st

from pipeline.inputs.duplicates import Duplicates
from pipeline.policy.blame import Replay, after_death, split


@given(st.integers(2, 500), st.floats(0, 1))
def test_a_split_keeps_every_member_and_makes_progress(count, failure_rate):
    groups = split(range(count), failure_rate)
    assert [member for group in groups for member in group] == list(range(count))
    assert len(groups) > 1


@given(st.sets(st.integers(0, 63), max_size=4), st.sampled_from(["crashed", "hung", "memory"]))
def test_deaths_convict_exactly_the_guilty(guilty, cause):
    tasks, passed, convicted, deaths = [Replay(range(64))], [], [], 0
    while tasks:
        task = tasks.pop()
        fatal = [index for index in task.pick if index in guilty]
        if not fatal:
            passed += task.pick
            continue
        deaths += 1
        replays, found = after_death(task, fatal[:1] if task.singly else None, cause, alone=True)
        tasks += replays
        convicted += found
    assert sorted(convicted) == sorted(guilty)
    assert sorted(passed) == sorted(set(range(64)) - guilty)
    assert deaths <= 1 + 4 * len(guilty)


def test_a_few_kills_from_outside_convict_nobody():
    task = Replay([5])
    for _ in range(5):
        [task], convicted = after_death(task, [5], "killed", alone=True)
        assert not convicted


@given(keys=st.lists(st.integers(0, 60), max_size=200), in_memory=st.integers(1, 50))
def test_all_but_the_last_record_of_a_key_are_duplicates(tmp_path_factory, keys, in_memory):

    duplicates, replaced = Duplicates(str(tmp_path_factory.getbasetemp()), in_memory), []
    for start in range(0, len(keys), 7):
        block = keys[start : start + 7]
        replaced += duplicates.add(block, range(start, start + len(block)))
    replaced += duplicates.finish()
    assert sorted(replaced) == [row for row, key in enumerate(keys) if key in keys[row + 1 :]]


@given(st.integers(0, 1999))
def test_one_guilty_record_in_a_large_batch_is_found_in_few_calls(guilty):
    tasks, calls, convicted = [Replay(range(2000))], 0, []
    while tasks:
        task = tasks.pop()
        calls += len(task.pick) if task.singly else 1
        if guilty in task.pick:
            replays, found = after_death(task, None, "crashed", alone=True)
            tasks += replays
            convicted += found
    assert convicted == [guilty]
    assert calls <= 33
