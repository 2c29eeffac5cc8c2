"""Programs that are put together from ordinary shapes give what the plain loop gives."""

import random
import textwrap

import pytest

from tests.definition.batched.hook import Hook

RECORDS = 70
HEADER = """
import contextlib, dataclasses, decimal, functools, io, threading
import numpy as np
import pandas as pd
from pipeline import batched

cache, counts, current, effects, loaded = {}, dict.fromkeys(range(99), 0), 0, [], None
frame, text, lock = pd.DataFrame({"x": [0]}), io.StringIO(), threading.Lock()
scratch = np.zeros(5000)

@dataclasses.dataclass
class Output:
    values: object

class Settings:
    scale = 1
    def set(self, scale):
        self.scale = scale

settings = Settings()
"""
# How a record calls `fn`, what `fn` takes, and how it gets a list of numbers from that.
ARGUMENTS = [
    ("[n]", "rows", "list(rows)"),
    ("[n] * (1 + n % 3)", "rows", "list(rows)"),
    ("np.array([[n, 1]])", "rows", "rows.sum(axis=1).tolist()"),
    ("{'x': np.array([n]), 'y': [2]}", "rows", "(rows['x'] * rows['y']).tolist()"),
    ("[{'x': n}], scale=n % 2", "rows, scale", "[row['x'] * scale for row in rows]"),
    ("[n], stop=[n % 5]", "rows, stop", "[0 if row % 7 in stop else row for row in rows]"),
    ("[[2**53 + n, 1] if n % 2 else [0.5, 1]]", "rows", "np.array(rows)[:, 0].tolist()"),
    ("pd.DataFrame({'x': [n]})", "rows", "rows['x'].tolist()"),
    ("(own := np.array([np.nan if n in (50, 51) else n]))", "rows", "fill(rows)"),
]
COMPUTATIONS = [
    "[2 * x for x in xs]",
    "[x * settings.scale for x in xs]",
    "[x - max(xs) for x in xs]",
    "xs[::-1]",
    "[1 // (x != 33) for x in xs]",
]
# What `fn` returns, and how a record reads its first row from that.
RESULTS = [
    ("ys", "got[0]"),
    ("np.array(ys, object)", "got[0]"),
    ("tuple(map(str, ys)), ys", "got[0][0]"),
    ("{'y': ys, 'model': 'm', 'cache': None}", "got['y'][0], got['model']"),
    ("{'y': ys, 'first': str(ys[0])}", "got['first']"),
    ("{str(y): 'seen' for y in ys}", "sorted(got)"),
    ("Output(ys)", "got.values[0]"),
    ("pd.DataFrame({'y': ys})", "got['y'].tolist()"),
    ("iter(ys)", "next(got)"),
]
# What a record does before its call, and what it reads after it. Some do so only rarely.
AROUND = [
    ("pass", "0"),
    ("loaded = loaded or [1]", "loaded[0]"),
    ("if n // 40 not in cache: cache[n // 40] = n // 40", "cache[n // 40]"),
    ("current = n", "current"),
    ("if n in (45, 46): current = n", "current * (n in (45, 46))"),
    ("if n == 45: counts[70] += 1", "counts[70] * (n == 45)"),
    ("if n in (45, 46): scratch[7] = n", "scratch[7] * (n in (45, 46))"),
    ("frame.loc[0, 'x'] = n", "int(frame.loc[0, 'x'])"),
    ("text.seek(0); text.write(f'{n:3}')", "text.getvalue()"),
    ("decimal.getcontext().prec = 3 + n % 5", "str(decimal.Decimal(1) / 3)"),
    ("settings.set(1 + n % 3)", "settings.scale"),
]
BLOCKS = [
    "contextlib.nullcontext()",
    "contextlib.suppress(KeyError)",
    "lock",
    "np.printoptions(precision=n % 5) if n % 2 else contextlib.nullcontext()",
]


def program(chance):
    def mostly_first(choices):
        return choices[0] if chance.random() < 0.5 else chance.choice(choices)

    arguments, parameters, numbers = chance.choice(ARGUMENTS)
    result, reading = mostly_first(RESULTS)
    before, after = mostly_first(AROUND)
    return HEADER + textwrap.dedent(f"""
        def fill(rows):
            rows[np.isnan(rows)] = 0
            return rows.tolist()

        @batched
        def fn({parameters}):
            xs = {numbers}
            ys = {mostly_first(COMPUTATIONS)}
            return {result}

        def record(n):
            global current, loaded
            own = np.zeros(1)
            print("effect", n)
            {before}
            with {mostly_first(BLOCKS)}:
                got = fn({arguments})
                return repr([({reading}), {after}, own.tolist(), str(np.array([np.pi]))])
    """)


def outcomes(source, run):
    namespace = {"__name__": "program"}
    exec(compile(source, "program.py", "exec"), namespace)
    with namespace["decimal"].localcontext():
        return [each if type(each) is str else repr(each) for each in run(namespace["record"])]


def in_a_loop(record):
    for n in range(RECORDS):
        try:
            yield record(n)
        except ZeroDivisionError as error:
            yield error


@pytest.mark.parametrize("seed", range(4))
def test_each_gives_the_loops_results_and_no_record_starts_twice(seed, capsys):
    chance, hooks = random.Random(seed), []

    def joining(record):
        hooks.append(Hook(record))
        return hooks[-1](range(RECORDS))

    for _ in range(50):
        source = program(chance)
        expected, effects = outcomes(source, in_a_loop), capsys.readouterr().out
        assert outcomes(source, joining) == expected, source
        assert sorted(capsys.readouterr().out.splitlines()) == sorted(effects.splitlines()), source
        assert hooks[-1].joined or hooks[-1].warnings, source
    assert 5 < sum(hook.joined and not hook.warnings for hook in hooks) < 40
