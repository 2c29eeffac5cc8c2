"""Runs a function over items as a worker would, in this process."""

import copy

from pipeline import Job
from pipeline.core.errors import Surroundings
from pipeline.definition.batched.joiner import Joiner
from pipeline.workers.attempts import Attempts, blame_for
from pipeline.workers.patience import Patience


class Hook:
    def __init__(self, function):
        self.said = []
        surroundings = Surroundings(blame_for, self.said.append)
        self.joiner = Joiner(function, surroundings)
        self._sort_out = Attempts(Job(), "infer", surroundings, Patience(print)).sort_out

    def __call__(self, items, size=16):
        """A result or an exception for each."""
        items = list(items)
        outcomes, pending = {}, list(range(len(items)))
        while pending:
            count = 1 if self.joiner.one_at_a_time else size
            group, pending = pending[:count], pending[count:]
            try:
                results = self.joiner.run([(copy.deepcopy(items[at]),) for at in group])
            except Exception as error:
                if len(group) > 1:
                    raise
                outcomes[group[0]] = error
                continue
            finished, results, not_run = self._sort_out(group, results, outcomes.__setitem__)
            outcomes.update(zip(finished, map(copy.deepcopy, results), strict=True))
            pending = not_run + pending
        return [outcomes[at] for at in range(len(items))]

    @property
    def warnings(self):
        """Those that say why calls are not joined."""
        return [text for text in self.said if "not joined" in text]

    @property
    def joined(self):
        return any(each.made < each.asked for each in self.joiner.functions.values())


def as_in_a_loop(function, count=40):
    """Asserts that it gives the loop's results, and returns the hook."""
    expected = [copy.deepcopy(function(n)) for n in range(count)]
    hook = Hook(function)
    assert hook(range(count)) == expected
    return hook
