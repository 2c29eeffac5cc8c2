"""Joined calls are checked against single ones, unless a second call would do harm."""

import asyncio
import itertools
import random

import numpy as np

from pipeline import batched
from tests.definition.batched.hook import Hook, as_in_a_loop


def test_a_difference_that_is_only_rounding_goes_on_being_joined():
    predict = batched(lambda rows: np.float32(rows) * (1 + 1e-3 * (len(rows) > 1)))
    hook = Hook(lambda n: predict([n])[0])
    assert np.allclose(hook(range(100)), range(100), rtol=2e-3) and hook.joined and not hook.said


def test_a_difference_that_begins_late_is_found_by_a_sample():
    predict = batched(lambda rows: [row * (len(rows) if row > 100 else 1) for row in rows])
    hook = Hook(lambda n: predict([n])[0])
    assert hook(range(800))[-100:] == list(range(700, 800))
    assert "other rows in company" in hook.warnings[0] and "--force" in hook.warnings[0]


def test_a_function_that_draws_at_random_is_joined_and_named():
    sample = batched(lambda rows: [(row, random.random()) for row in rows])
    hook = Hook(lambda n: sample([n])[0][0])
    assert hook(range(50)) == list(range(50)) and hook.joined
    assert ["draws at random" in text for text in hook.said] == [True]


def test_a_function_with_effects_sees_each_row_once(project, tmp_path):
    numbers = itertools.count()

    def to_file(rows):
        with open(tmp_path / "log", "a") as log:
            log.write("x" * len(rows))
        return rows

    for function, count in [
        (lambda rows: project.db.log.insert_many({} for _ in rows).inserted_ids, None),
        (to_file, lambda: (tmp_path / "log").stat().st_size),
        (lambda rows: [next(numbers) for _ in rows], lambda: next(numbers)),
    ]:
        hook = Hook(lambda n, function=function: batched(function)([n])[0])
        hook(range(50))
        assert (count() if count else project.db.log.count_documents({})) == 50
        assert hook.joined and "has effects" in hook.said[0]


def test_a_query_is_no_effect_so_rows_in_another_order_are_found(project):
    products = project.db.products
    products.insert_many({"_id": n} for n in range(40))
    find = batched(lambda ids: products.find({"_id": {"$in": ids}}).to_list())
    assert "another order" in as_in_a_loop(lambda n: find([39 - n])[0]).warnings[0]


def test_a_list_beside_the_batch_is_not_guessed_at_if_it_cannot_be_checked():
    calls = []
    cut = batched(lambda rows, stop: calls.append(1) or [row in stop for row in rows])
    hook = as_in_a_loop(lambda n: cut([n], stop=[n + 1]))
    assert not hook.joined and "whether each list" in hook.warnings[0]


def test_a_property_of_a_librarys_object():
    import logging

    shared = logging.Handler()

    def configure(handler, n):
        handler.name = str(n)

    hook = as_in_a_loop(lambda n: (configure(shared, n), batched(list)([n]), shared.name))
    assert "shared.name, a shared property" in hook.warnings[0]


def test_a_late_change_that_no_bytecode_shows_fails_those_that_it_may_have_reached():
    shared, same = [0], batched(list)

    def put(holder, n):
        holder[0] = n

    def infer(n):
        before = shared[0]
        if n == 10:
            put(shared, n)
        return same([n])[0] + (shared[0] - before) * (n != 10)

    outcomes = Hook(infer)(range(40))
    assert [n for n in range(40) if outcomes[n] != n] == list(range(2, 10))
    assert "Another record overwrote shared" in str(outcomes[2])


def test_a_call_under_an_event_loop():
    async def predict(n):
        return batched(list)([n])

    loop = asyncio.new_event_loop()
    hook = as_in_a_loop(lambda n: loop.run_until_complete(predict(n)))
    loop.close()
    assert not hook.joined and hook.warnings


def test_a_tokenizers_result_keeps_what_is_beside_its_fields():
    from transformers import PreTrainedTokenizerFast

    from tests.jobs.tiny import wordpiece

    tokenize = batched(PreTrainedTokenizerFast(tokenizer_object=wordpiece()))
    hook = as_in_a_loop(lambda n: tokenize(["tea " * n]).word_ids(0), 20)
    assert "_encodings" in hook.warnings[0]
