"""The `prompt` job against simulated servers, with every setting on auto."""

import argparse
import itertools
import json
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks import servers
from benchmarks.arena import DATABASE, PRODUCT_COMMAND, open_arena
from benchmarks.isolation import go_offline
from benchmarks.measure import measure
from benchmarks.records import write_lines
from tests.policy.servers import Server

SECONDS = 60
CAPACITIES = 4, 64, 1000
MOST_FOR_DEFAULTS = 4000  # Given 60,000 records, Daft had made no call after a quarter of an hour.
_numbers = itertools.count()


def kinds(capacity):
    """A call takes a second, on average."""
    changes = [(20, capacity // 4), (40, 2 * capacity)]
    return {
        "A rate limit": {"kind": "bucket", "capacity": capacity},
        "A cap on calls at once": {"kind": "cap", "capacity": capacity},
        "A queue without limit": {"kind": "queue", "capacity": capacity},
        "Very unequal answers": {"kind": "batching", "capacity": capacity, "spread": 1.0},
        "A cap that changes": {"kind": "cap", "capacity": capacity, "changes": changes},
    }


def calls_in_a_run(server):
    return round(Server(**server).most_calls(SECONDS))


class Trial:
    """One server, one input and one collection."""

    def __init__(self, arena, port, count, bad=0):
        self._arena, self._address, self.count = arena, f"http://127.0.0.1:{port}", count
        self._name = name = f"trial{next(_numbers)}"
        self._file, self.results = arena.folder / f"{name}.jsonl", arena.db[name]
        texts = (
            f"{'too long' if bad and n % (count // bad) == 0 else 'Is'} {n}?" for n in range(count)
        )
        write_lines(self._file, ({"text": text} for text in texts))

    @property
    def figures(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self._address}/figures") as reply:
            return json.load(reply)

    def ours(self):
        arena, options = self._arena, (f"url={self._address}/v1", "prompt={text}")
        words = [*PRODUCT_COMMAND, "run", self._file, "--job", "prompt", "--collection", self._name]
        words += ["--uri", servers.mongo_uri(arena.mongo_port), "--database", DATABASE]
        return [
            *words,
            "--state-dir",
            arena.folder / self._name,
            *(f"--option={x}" for x in options),
        ]

    def peer(self, way, at_once=0):
        module = "benchmarks.peers.chat_callers"
        return [sys.executable, "-m", module, way, self._file, f"{self._address}/v1", at_once]


@contextmanager
def trial(arena, server, count=None, bad=0):
    count = count or calls_in_a_run(server)
    command = [sys.executable, "-m", "benchmarks.chat_server", json.dumps(server)]
    with servers.serving(command) as port:
        yield Trial(arena, port, count, bad)


def our_rate(arena, server, count=None):
    with trial(arena, server, count) as case:
        seconds, figures = measure(case.ours()).seconds, case.figures
        assert case.results.count_documents({"answer": "Yes."}) == figures["answered"] == case.count
        return case.count / seconds, figures["refused"] / (figures["refused"] + case.count)


def script_rate(arena, server, count=None):
    """It is told the server's highest capacity, and tries again 0.1 s after a refusal."""
    at_once = (
        max(server["capacity"], *dict(server.get("changes", ())).values(), 0) if server else 64
    )
    with trial(arena, server, count) as case:
        return case.count / measure(case.peer("script", at_once)).seconds


def default_rate(arena, server, way):
    """From its first call, so without its start-up. It is 0 if it gives up."""
    count = min(calls_in_a_run(server), MOST_FOR_DEFAULTS)
    with trial(arena, server, count) as case, servers.running(case.peer(way), "") as process:
        while process.poll() is None and case.figures["seconds"] < SECONDS:
            time.sleep(0.2)
        figures = case.figures
        assert figures["seconds"] or "openai.API" in process.said(), process.said()
        return 0 if process.poll() else figures["answered"] / figures["seconds"]


def side_by_side(function, cases, at_once):
    """They mostly wait. They start apart, so that none is short of a core."""
    with ThreadPoolExecutor(at_once) as threads:
        futures = []
        for case in cases:
            futures.append(threads.submit(function, case))
            time.sleep(3)
        return [each.result() for each in futures]


def capacities(arena, chosen):
    for capacity in chosen:
        cases, at_once = kinds(capacity), 5 if capacity < 1000 else 2
        ours = side_by_side(lambda x: our_rate(arena, x), cases.values(), at_once)
        tuned = side_by_side(lambda x: script_rate(arena, x), cases.values(), at_once)
        for name, (rate, refused), script in zip(cases, ours, tuned, strict=True):
            yield (
                f"{name}, {capacity:,}",
                f"{rate:.1f} a second, {rate / script:.2f}× the script; {refused:.1%} refused",
            )


def defaults(arena, chosen):
    for capacity, way in itertools.product(chosen, ("daft", "ray_data")):
        # Daft starts a great many calls at once, and needs both cores for that.
        cases, at_once = kinds(capacity), 1 if way == "daft" and capacity > 4 else 5
        rates = side_by_side(
            lambda x, way=way: default_rate(arena, x, way), cases.values(), at_once
        )
        for name, rate in zip(cases, rates, strict=True):
            yield f"{name}, {capacity:,}: {way}", f"{rate:.1f} a second" if rate else "It gives up"


def bad_records(arena, _):
    server = {"kind": "cap", "capacity": 64, "seconds": 0.1}
    with trial(arena, server, 200, bad=10) as case:
        with servers.running(case.ours(), "") as process:
            process.wait()
        yield "10 bad records in 200", f"{case.figures['answered']} successful calls"


def kills(arena, _):
    for victim in "consumer", "supervisor":
        with trial(arena, {"kind": "cap", "capacity": 64}, 900) as case:
            with servers.running(case.ours(), "") as process:
                servers.wait_until(process, lambda: case.figures["answered"] > 400)
                consumers = [x for x in process.children(True) if "infer" in " ".join(x.cmdline())]
                (consumers[0] if victim == "consumer" else process).kill()
                process.wait()
            measure(case.ours())
            assert case.results.count_documents({}) == case.count
            again = case.figures["answered"] - case.count
        yield f"A kill of the {victim}", f"{again} paid again, with 64 in flight and 64 a second"


def instant(arena, _):
    ours, script = our_rate(arena, None, 100_000)[0], script_rate(arena, None, 100_000)
    yield "A server that answers at once", f"{ours:,.0f} a second; the script makes {script:,.0f}"


def main():
    parts = {x.__name__: x for x in (bad_records, kills, instant, capacities, defaults)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.remote", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--capacities", nargs="+", type=int, default=CAPACITIES)
    arguments = parser.parse_args()
    go_offline(needs_model=False, must_isolate="defaults" in arguments.parts)
    print("| Measured | Result |\n|---|---|")
    with open_arena(with_redis=False) as arena:
        for part in arguments.parts:
            for name, result in parts[part](arena, arguments.capacities):
                print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
