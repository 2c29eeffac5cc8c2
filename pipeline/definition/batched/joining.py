"""Makes one call of a batched function for many callers, and checks it against their own calls."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

from pipeline.core.errors import Blame, Surroundings
from pipeline.definition.batched import rows
from pipeline.definition.batched.calls import BatchedCall
from pipeline.definition.batched.closeness import are_close, largest_number
from pipeline.definition.batched.effects import call_and_notice_effects

_FIRST_CALLS_ALONE = 2  # The first may load a model, which would look like an effect.
# A kind of call is a key: its shapes, types and other arguments. Some jobs have a great many.
_FIRST_KINDS, _CHECKS_OF_A_FIRST_KIND, _CHECKS_OF_A_LATER_KIND, _MOST_KINDS = 4, 32, 2, 1024
_CALLS_BETWEEN_SAMPLES = 32
_TRIES_FOR_RANDOMNESS = 3
_CALLS_UNTIL_GROWING = 64

_EDITS = "it changes its arguments. Let it work on a copy."
_DIFFERS = (
    "it gives a record other rows in company than alone. The usual causes are padding, an option "
    "that is a list (pass it as a tuple), and rows that come back in another order."
)


class _Unjoinable(Exception):
    """Its text says why."""


class JoinedFunction:
    """What is known of one batched function, and the calls that are made to it."""

    def __init__(self, call: BatchedCall, caller: Any, surroundings: Surroundings) -> None:
        """`caller` is the function that the records run."""
        self.name, self.function = call.to._batched_label[0], call.to.__wrapped__
        self._caller, self._surroundings = caller, surroundings
        self.asked = self.made = 0  # Checks are not counted.
        self.is_refused = False  # Its calls are never joined again.
        self.obstacle = ""  # Why one of its calls was last kept from being joined.
        self._calls_observed = 0
        self._checks_left: dict[object, int] = {}
        self._joined_calls = self._unchecked_calls = 0
        self._most_callers = float("inf")  # That fit in memory together.
        self._is_random = self._has_said_unchecked = False
        self._chance = random.Random()  # The job's own generator stays undisturbed.

    @property
    def may_be_joined(self) -> bool:
        return self._calls_observed >= _FIRST_CALLS_ALONE and not self.is_refused

    def note_obstacle(self, obstacle: str) -> None:
        if not self.obstacle:
            self._surroundings.warn(f"calls to {self.name} are not joined: {obstacle}")
        self.obstacle = obstacle

    def make_alone(self, call: BatchedCall) -> Any:
        """The call exactly as its record made it. The first ones show what the function is like."""
        self.made += 1
        args, kwargs = call.arguments
        make = partial(call.to.__wrapped__, *args, **kwargs)
        if self._calls_observed >= _FIRST_CALLS_ALONE or self.is_refused or not call.size:
            return make()
        before, has_effects = rows.digest(call.arguments), False
        if self._calls_observed and call.may_hold_an_option:
            result, has_effects = call_and_notice_effects(make, call.to.__wrapped__, self._caller)
        else:
            result = make()
        self._calls_observed += 1
        try:
            if rows.digest(call.arguments) != before:
                raise _Unjoinable(_EDITS)
            _shared_out(result, [call])
            if has_effects:
                self._go_on_unchecked(call, "has effects")
        except _Unjoinable as reason:
            self._refuse(str(reason))
        return result

    def answer(self, calls: Sequence[BatchedCall]) -> None:
        """Make like calls as one, or as halves if that raises. Lone calls are left unanswered."""
        if len(calls) < 2 or self.is_refused:
            return
        if len(calls) > self._most_callers or not self._try_as_one(calls):
            self.answer(calls[: len(calls) // 2])
            self.answer(calls[len(calls) // 2 :])

    def _try_as_one(self, calls: Sequence[BatchedCall]) -> bool:
        """Returns False if fewer of them should be tried."""
        try:
            shares = self._surroundings.patiently(partial(self._checked_shares, calls))
        except _Unjoinable as reason:
            self._refuse(str(reason))
            return True
        except (Exception, SystemExit) as error:
            blame = self._surroundings.blame(error)
            if blame is Blame.FATAL:
                raise
            if blame is Blame.MEMORY:
                self._most_callers = max(1, len(calls) // 2)
                self._surroundings.warn(f"{self.name} runs out of memory, so its calls are split.")
            if blame is Blame.OUTAGE:
                for call in calls:
                    call.error = error
            return blame is Blame.OUTAGE
        for call, share in zip(calls, shares, strict=True):
            call.result = share
        self._joined_calls += 1
        if self._joined_calls % _CALLS_UNTIL_GROWING == 0:  # Memory may have been freed.
            self._most_callers = 1.125 * self._most_callers + 1
        return True

    def _checked_shares(self, calls: Sequence[BatchedCall]) -> Sequence[Any]:
        first, to_check = calls[0], self._callers_to_check(calls)
        columns = zip(*[call.columns for call in calls], strict=True)
        arguments = first.with_columns(list(map(rows.joined, columns)))
        make, has_effects = partial(first.make_with, arguments), False
        before = rows.digest(arguments)
        self.made += 1
        try:
            if to_check:
                result, has_effects = call_and_notice_effects(
                    make, first.to.__wrapped__, self._caller
                )
            else:
                result = make()
        finally:
            if rows.digest(arguments) != before:  # It has edited copies, which no caller would see.
                raise _Unjoinable(_EDITS)
        shares = _shared_out(result, calls)
        if has_effects:
            self._go_on_unchecked(first, "has effects")
        elif to_check:
            scale = largest_number(shares)
            for at in to_check:
                self._check(calls[at], shares[at], scale)
        if to_check:
            self._unchecked_calls = 0
            if first.key in self._checks_left:
                self._checks_left[first.key] -= len(to_check)
        return shares

    def _callers_to_check(self, calls: Sequence[BatchedCall]) -> list[int]:
        key, kinds = calls[0].key, len(self._checks_left)
        if key not in self._checks_left and kinds < _MOST_KINDS:
            is_first = kinds < _FIRST_KINDS
            self._checks_left[key] = (
                _CHECKS_OF_A_FIRST_KIND if is_first else _CHECKS_OF_A_LATER_KIND
            )
        self._unchecked_calls += 1
        is_sample_due = self._unchecked_calls >= _CALLS_BETWEEN_SAMPLES
        count = max(self._checks_left.get(key, 0), int(is_sample_due))
        return self._chance.sample(range(len(calls)), min(count, len(calls)))

    def _check(self, call: BatchedCall, share: Any, scale: float) -> None:
        if self._is_random:
            return self._go_on_unchecked(call, "draws at random")
        alone = self._again_alone(call)
        if are_close(alone, share, scale):
            return
        for _ in range(_TRIES_FOR_RANDOMNESS):
            if not are_close(alone, self._again_alone(call), scale):
                self._is_random = True
                return self._go_on_unchecked(call, "draws at random")
        earlier = " Earlier results may be affected: --force computes them again."
        raise _Unjoinable(_DIFFERS + (earlier if self._joined_calls else ""))

    def _again_alone(self, call: BatchedCall) -> Any:
        try:
            result = call.make_with(call.with_columns(list(map(rows.own, call.columns))))
        except Exception as error:
            if self._surroundings.blame(error) is not Blame.RECORD:
                raise
            raise _Unjoinable(f"it passes in company where it fails alone: {error!r}.") from None
        return _shared_out(result, [call])[0]

    def _go_on_unchecked(self, call: BatchedCall, because_it: str) -> None:
        if call.may_hold_an_option:
            raise _Unjoinable(
                f"it {because_it}, so we cannot check whether each list that it gets is a batch. "
                "Pass an option as a tuple, and several inputs as one list of tuples."
            )
        if not self._has_said_unchecked:
            self._has_said_unchecked = True
            self._surroundings.warn(
                f"{self.name} {because_it}, so its joined calls cannot be checked against single "
                "ones. Each row of its result must depend only on the same row of its arguments."
            )

    def _refuse(self, reason: str) -> None:
        self.is_refused, self.obstacle = True, ""
        self.note_obstacle(reason)


def _shared_out(result: Any, calls: Sequence[BatchedCall]) -> Sequence[Any]:
    try:
        return rows.shared_out(result, [call.size or 0 for call in calls])
    except rows.NoRows as problem:
        raise _Unjoinable(
            f"it returned {problem}. To be joined, it must return a list, an array or a tensor "
            "with a row for each row that it gets, or a dict or a tuple of those."
        ) from None
