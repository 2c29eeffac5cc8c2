"""What is joined, what each record gets back, and who fails."""

import copy
import functools
import inspect
import pickle
import random
from collections import Counter, UserDict, defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pipeline import Job, UsageError, batched
from pipeline.core.settings import JobSettings
from pipeline.definition.loading import LoadedJob
from pipeline.definition.shipping import ship, unship
from pipeline.definition.spec import spec_from_object
from tests.definition.batched.hook import Hook, as_in_a_loop

Pair = namedtuple("Pair", "left right")


@batched
def double(numbers):
    """Twice each."""
    return [2 * n for n in numbers]


def test_after_two_records_each_batch_is_one_call():
    sizes = []
    predict = batched(lambda rows: sizes.append(len(rows)) or rows * 2)
    assert Hook(lambda n: int(predict(np.array([n]))[0]))(range(34)) == list(range(0, 68, 2))
    assert sizes == [1, 1, 16, 16]


@pytest.mark.parametrize("kind", [dict, UserDict, functools.partial(defaultdict, None)])
def test_mappings_and_tuples_keep_their_kind_both_ways(kind):
    @batched
    def predict(inputs, pair, *, scale):
        assert type(inputs) is type(kind({})) and type(pair) is Pair
        sums = Pair(inputs["x"] * scale + pair.left, [text.upper() for text in pair.right])
        return kind({"sums": sums, "model": "m", "cache": None})

    def infer(n):
        got = predict(
            kind({"x": np.full((2, 3), n)}), Pair(np.ones((2, 1)), ["a", f"b{n}"]), scale=3
        )
        return type(got), got["sums"].left.tolist(), got["sums"].right, got["model"], got["cache"]

    assert as_in_a_loop(infer).joined


@pytest.mark.parametrize(
    "arguments",
    [
        lambda odd: (np.ones((1, 2 + odd)), 1),
        lambda odd: (np.ones(1, "f4" if odd else "f8"), 1),
        lambda odd: ([1.0 if odd else 1], 1),
        lambda odd: ([1], True if odd else 1),
        lambda odd: ([1], {"a": odd}),
    ],
)
def test_calls_that_differ_in_shape_type_or_another_argument_are_made_apart(arguments):
    sizes = []

    @batched
    def describe(rows, other):
        sizes.append(len(rows))
        rows = np.asarray(rows)
        return [f"{rows.dtype} {rows.shape[1:]} {other}"] * len(rows)

    as_in_a_loop(lambda n: describe(*arguments(n % 2)), 18)
    assert sizes[-2:] == [8, 8]


@pytest.mark.parametrize("seed", range(20))
def test_records_make_any_number_of_calls_of_any_size_to_several_functions(seed):
    @batched
    def shift(rows, by):
        if 13 in rows:
            raise ValueError("unlucky")
        return rows + by

    def infer(n):
        chance, seen = random.Random(seed * 100 + n), []
        for _ in range(chance.randrange(4)):
            rows = [chance.randrange(60) for _ in range(chance.randrange(4))]
            try:
                seen += (
                    double(rows) if chance.random() < 0.5 else shift(np.array(rows), n % 2).tolist()
                )
            except ValueError as error:
                seen.append(str(error))
        return seen

    assert as_in_a_loop(infer, 80).joined


@pytest.mark.parametrize("size", [2, 3, 16])
def test_a_list_of_outputs_is_told_from_a_list_of_rows(size):
    outputs = batched(lambda rows: [rows + 1, rows + 2])
    vectors = batched(lambda rows: [np.array([row, -row]) for row in rows])

    def infer(n):
        return [np.array(each(np.array([n]))).tolist() for each in (outputs, vectors)]

    assert Hook(infer)(range(20), size) == list(map(infer, range(20)))


def test_only_the_guilty_fail_and_no_record_runs_twice(capsys):
    inverse = batched(lambda numbers: [1 / (n - 7) for n in numbers])

    def infer(n):
        print(n)
        if n == 4:
            raise SystemExit("before")
        return inverse([n])[0] / (n - 9)

    outcomes = Hook(infer)(range(20))
    failed = {n: type(each) for n, each in enumerate(outcomes) if type(each) is not float}
    assert failed == {4: SystemExit, 7: ZeroDivisionError, 9: ZeroDivisionError}
    assert set(Counter(capsys.readouterr().out.split()).values()) == {1}
    assert outcomes[8] == -1


def test_a_lack_of_memory_splits_the_call_and_no_record_starts_again(capsys):
    @batched
    def predict(rows):
        if len(rows) > 4 or 11 in rows:
            raise MemoryError
        return rows

    hook = Hook(lambda n: print(n) or predict([n])[0])
    outcomes = hook(range(50))
    assert type(outcomes.pop(11)) is MemoryError and outcomes == [*range(11), *range(12, 50)]
    starts = Counter(capsys.readouterr().out.split())
    assert [n for n, count in starts.items() if count > 1] == ["11"]
    assert hook.joined and "runs out of memory" in hook.said[0]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda rows: rows[1:], "0 rows for 1"),
        (lambda rows: rows[:1], "1 row for 16"),
        (lambda rows: None, "None, which has no rows"),
        (lambda rows: {"y": rows, "mean": 0.5}, "a value of type float in ['mean']"),
        (lambda rows: (tuple(map(str, rows)), rows), "a value of type tuple in [0] that holds no"),
    ],
)
def test_a_result_that_cannot_be_split_is_not_joined_and_says_why(answer, words):
    @batched
    def my_model(rows):
        return answer(rows)

    [warning] = as_in_a_loop(lambda n: my_model([n])).warnings
    assert f"my_model are not joined: it returned {words}" in warning


def test_a_record_whose_row_is_left_out_fails_alone():
    predict = batched(lambda rows: [row for row in rows if row != 9])
    outcomes = Hook(lambda n: predict([n])[0])(range(18))
    assert [n for n in range(18) if outcomes[n] != n] == [9]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda fn, n: fn(n), "no list, array or tensor"),
        (lambda fn, n: fn([n], ["a", "b"]), "differ in length"),
    ],
)
def test_a_call_that_cannot_be_joined_is_made_alone_and_says_why(call, words):
    predict = batched(lambda rows, labels=None: (rows, labels))
    hook = as_in_a_loop(lambda n: call(predict, n))
    assert not hook.joined and len(hook.warnings) == 1 and words in hook.warnings[0]


def test_methods_fresh_wrappers_nested_functions_and_other_threads():
    class Model:
        def __init__(self, offset):
            self.offset = offset

        @batched
        def predict(self, rows):
            return [row + self.offset for row in double(rows)]

    models = Model(1), Model(2)

    def infer(n):
        with ThreadPoolExecutor(1) as pool:
            elsewhere = pool.submit(double, [n]).result()
        return elsewhere, models[n % 2].predict([n]), batched(list)([n])

    tallies = as_in_a_loop(infer, 18).joiner.functions.values()
    assert {each.name: each.made for each in tallies} == {"Model.predict": 4, "list": 3}


def test_anywhere_else_it_is_the_function():
    assert double([1]) == [2] and double.__doc__ == "Twice each." and double.__name__ == "double"
    assert list(inspect.signature(double).parameters) == ["numbers"]
    assert batched(len)("abc") == 3
    model = batched(functools.partial(max, 5))
    model.note = "kept"
    assert model.args == (5,) and model.__wrapped__.note == "kept"
    with pytest.raises(UsageError, match=r"batched\(model.predict\)"):
        batched([1])


def test_it_is_still_batched_after_shipping():
    assert pickle.loads(pickle.dumps(double)) is double is copy.deepcopy(double)

    @batched
    def countdown(rows):
        return countdown([row - 1 for row in rows]) if min(rows) > 0 else rows

    assert as_in_a_loop(unship(ship(lambda n: countdown([3])))).joined


@pytest.mark.parametrize("model", [len, lambda rows: rows, np.poly1d([1, 2]), np.eye(2).dot])
def test_wrapping_an_option_leaves_the_fingerprint_alone(home, model):
    def identity(wrap):
        job = Job.from_functions(infer=wrap(abs), model=wrap(model), more={"m": wrap(model)})
        loaded = LoadedJob(spec_from_object(job, JobSettings()))
        info = loaded.info(loaded.instance())
        return info.salt, info.hidden_state

    assert identity(batched) == identity(lambda function: function)
