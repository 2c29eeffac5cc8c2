"""For `try`: whether the batched calls of a hook can be joined, and give the same results if so."""

from pipeline.core import log
from pipeline.definition.batched.closeness import are_close, largest_number
from pipeline.protocol.stages import Stage
from pipeline.runs.local_hooks import LocalHooks, LocalRecord


class Rehearsal:
    """It remembers the records that a stage has run one by one, and then runs them together."""

    def __init__(self, hooks: LocalHooks, stage: Stage) -> None:
        self._hooks, self._stage = hooks, stage
        self._before: list[LocalRecord] = []
        self._after: list[LocalRecord] = []

    def remember(self, before: LocalRecord, after: LocalRecord) -> None:
        self._before.append(before)
        self._after.append(after)

    def conclude(self) -> None:
        joiner, stage = self._hooks.attempts[self._stage].joiner, self._stage
        if joiner is None:
            return
        if not joiner.functions:
            if stage is Stage.INFER and self._before:
                log.say("infer called no pipeline.batched function, so no calls would be joined.")
            return
        if len(self._before) < 2:
            log.say(f"In {stage}, calls were not joined: that takes two records or more.")
            return
        for function in joiner.functions.values():
            function.asked = function.made = 0
        if not joiner.conflict:
            self._hooks.run_stage(stage, self._before, "")
        if joiner.conflict:
            log.say(f"In {stage}, calls were not joined: {joiner.conflict}")
            return
        if error := next((each.error for each in self._before if each.error), None):
            log.warn(f"{stage} fails when its calls are joined: {error.error}")
            return
        for function in joiner.functions.values():
            calls = f"In {stage}, {log.amount(function.asked, 'call')} to {function.name}"
            were = "was" if function.asked == 1 else "were"
            if function.made < function.asked:
                log.say(f"{calls} {were} joined into {function.made}.")
            else:
                why = function.obstacle or "no two had the same shapes, types and other arguments."
                log.say(f"{calls} {were} not joined: {why}")
        together, alone = ([each.value for each in run] for run in (self._before, self._after))
        if not are_close(alone, together, largest_number(alone)):
            log.warn(
                f"{stage} gave other results when its records ran again, together. Unless it is "
                "random or keeps a state, do not wrap its model in pipeline.batched."
            )
