"""A function that is right in a plain loop stays right, whatever its records share."""

import contextlib
import contextvars
import functools
import os
import queue
import random
import threading
import types

import numpy as np
import pytest

from pipeline import batched
from tests.definition.batched.hook import Hook, as_in_a_loop

pytestmark = pytest.mark.timeout(60)
current = None


@batched
def double(rows):
    return np.asarray(rows) * 2


def predict(n):
    return int(double([n])[0])


def stays_right_and_names(infer, culprit):
    hook = as_in_a_loop(infer)
    assert not hook.joined and culprit in hook.warnings[0]


@pytest.mark.parametrize(
    "kind", [threading.Lock, threading.RLock, threading.Condition, threading.Semaphore]
)
def test_a_lock_held_across_the_call(kind):
    guard = kind()

    def in_a_block(n):
        with guard:
            return predict(n)

    def by_hand(n):
        guard.acquire()
        doubled = predict(n)
        guard.release()
        return doubled

    def released_first(n):
        with guard:
            n += 1
        return predict(n)

    stays_right_and_names(in_a_block, "`with` block of test_sharing.py line")
    stays_right_and_names(by_hand, "guard")
    assert as_in_a_loop(released_first).joined


def test_a_resource_borrowed_from_a_queue():
    pool = queue.Queue()
    pool.put(10)

    def infer(n):
        resource = pool.get()
        doubled = predict(n)
        pool.put(resource)
        return doubled + resource

    stays_right_and_names(infer, "pool.queue")


def test_a_global():
    def remember(n):
        global current
        current = n

    stays_right_and_names(lambda n: (remember(n), predict(n), current), "current")


class Slotted:
    __slots__ = ("value",)


class Plain:
    pass


@pytest.mark.parametrize(
    "kind", [Plain, Slotted, threading.local, types.SimpleNamespace, lambda: Plain]
)
def test_an_attribute_that_is_there_only_during_the_call(kind):
    state = kind()

    def infer(n):
        state.value = n
        result = predict(n), state.value
        del state.value
        return result

    stays_right_and_names(infer, "state")


@pytest.mark.parametrize(
    "make",
    [lambda: {0: 0}, lambda: [0], lambda: [0] * 500, lambda: bytearray(1)]
    + [functools.partial(np.zeros, size) for size in (1, 10**4, 10**6)],
)
def test_a_buffer(make):
    buffer = make()

    def infer(n):
        buffer[0] = n
        return predict(n) + int(buffer[0])

    stays_right_and_names(infer, "buffer")


def test_a_setting_that_the_batched_function_reads():
    class Model:
        scale = 1

        def set_scale(self, scale):
            self.scale = scale

        def predict(self, rows):
            return [row * self.scale for row in rows]

    model = Model()
    scaled = batched(model.predict)
    stays_right_and_names(lambda n: (model.set_scale(n), scaled([n])), "self.scale")


def test_a_setting_of_a_model_that_is_wrapped_whole():
    class Model:
        def __call__(self, rows):
            return [row * self.scale for row in rows]

    model = batched(Model())

    def infer(n):
        model.scale = n
        return model([n])

    stays_right_and_names(infer, "model.scale")


def test_the_environment(monkeypatch):
    monkeypatch.setenv("RECORD", "")

    def infer(n):
        os.environ["RECORD"] = str(n)
        return predict(n), os.environ["RECORD"]

    stays_right_and_names(infer, "environ")


def test_what_the_batched_function_leaves_for_its_caller():
    seen = {}

    @batched
    def with_a_forward_hook(rows):
        seen["hidden"] = [-row for row in rows]
        return rows

    stays_right_and_names(lambda n: (with_a_forward_hook([n]), seen["hidden"][0]), "seen")


def test_a_running_total_loses_nothing():
    total = 0

    def infer(n):
        nonlocal total
        total += predict(n)
        return total

    assert Hook(infer)(range(40))[-1] == 40 * 39


def test_a_seed_for_each_record():
    def infer(n):
        import random

        random.seed(n)
        return predict(n), random.random()

    def with_its_own_generator(n):
        options = types.SimpleNamespace(seed=n)
        generator = random.Random(options.seed)
        return predict(n), generator.random()

    stays_right_and_names(infer, "random.seed")
    assert as_in_a_loop(with_its_own_generator).joined


@pytest.mark.parametrize("size", [1, 10**4])
@pytest.mark.parametrize("rare", [10, 17, 18, 30])
def test_a_function_that_overwrites_something_in_a_rare_branch_never_takes_turns(size, rare):
    scratch = np.zeros(size)

    def infer(item):
        n = item["n"] = item["n"] + 1
        if n - 1 in (rare, rare + 1):
            scratch[0] = n
            return predict(n) + scratch[0]
        before = scratch[0]
        return predict(n) + scratch[0] - before + n

    hook = Hook(infer)
    assert hook({"n": n} for n in range(80)) == [3 * n for n in range(1, 81)]
    assert not hook.joined and "changes scratch" in hook.warnings[0]


def test_what_is_only_read_loaded_once_or_kept_by_the_model_does_not_stop_the_joining():
    class Model:
        def __init__(self):
            self.labels, self.calls = list(range(5000)), 0

        def predict(self, rows):
            self.calls += 1
            return rows

    model, table, cached = None, np.arange(10**5), functools.cache(lambda n: -n)

    def infer(n):
        nonlocal model
        model = model or Model()
        with open(__file__) as file, contextlib.suppress(KeyError):
            return model.labels[batched(model.predict)([n])[0]], table[n], cached(n), file.read(1)

    hook = Hook(infer)
    assert hook(range(34)) == [(n, n, -n, '"') for n in range(34)]
    assert model.calls == 4 and not hook.warnings


def test_a_block_of_unknown_effect_is_never_left_open(tmp_path):
    def infer(n):
        with contextlib.nullcontext(), np.printoptions(precision=n % 5):
            return predict(n), str(np.array([np.pi]))

    def half_inside(n):
        return infer(n), predict(n)

    stays_right_and_names(infer, "`with` block")
    assert as_in_a_loop(half_inside).joined


def test_each_record_has_its_own_context_variables():
    outer, request = contextvars.ContextVar("outer"), contextvars.ContextVar("request")
    outer.set("inherited")
    assert as_in_a_loop(
        lambda n: (request.set(n) and predict(n), request.get(), outer.get())
    ).joined


def test_the_batched_function_sees_its_callers_context_variables():
    language = contextvars.ContextVar("language")
    translate = batched(lambda rows: [f"{language.get()} {row}" for row in rows])
    assert as_in_a_loop(lambda n: language.set("de" if n % 3 else "fr") and translate([n])).joined


def test_results_may_be_edited_and_the_function_may_reuse_its_buffer():
    out = np.zeros(64)

    @batched
    def into_buffer(rows):
        out[: len(rows)] = rows
        return out[: len(rows)], [{"tags": []}] * len(rows)

    def infer(n):
        values, [extra] = into_buffer(np.array([n]))
        values += 1
        extra["tags"].append(n)
        return values.tolist(), extra, predict(n)

    assert as_in_a_loop(infer).joined


def test_an_argument_is_taken_when_the_call_is_made():
    hidden = np.nditer(np.zeros(1), op_flags=["readwrite"])  # A buffer that no watch can reach.

    def infer(n):
        np.copyto(hidden.operands[0], n)
        return double(hidden.operands[0]).tolist()

    assert as_in_a_loop(infer).joined


@pytest.mark.parametrize("above", [0, 9])
def test_a_function_that_edits_its_argument(above):
    @batched
    def scale(rows):
        rows[rows > above] *= 2
        return rows + 1

    hook = as_in_a_loop(lambda n: (scale(x := np.array([n])).tolist(), x.tolist()))
    assert "scale are not joined: it changes its arguments" in hook.warnings[0]
