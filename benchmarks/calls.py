"""Times calls: alone, beside bulk work, in a flood, and against LitServe and Celery."""

import argparse
import gzip
import json
import socket
import statistics
import sys
import time
from contextlib import contextmanager, suppress

from benchmarks import servers
from benchmarks.arena import DATABASE, PRODUCT_COMMAND, job_flags, open_arena
from benchmarks.callers import TOKEN, call
from benchmarks.isolation import go_offline
from benchmarks.measure import PeakMemory, measure
from benchmarks.records import write_lines
from benchmarks.texts import real_texts
from benchmarks.workloads import RESULTS
from pipeline.host.processes import allow_many_open_files

CALLERS = 64
SECONDS = 10
JOBS = {"device": job_flags("device"), "minilm": ["--job", "embed", "--option", "keep=[]"]}
# A batch size, the seconds to wait for it, and processes. The best of these counts.
PEER_SETTINGS = {
    "device": ["64 0.002 1", "32 0.005 1", "32 0.005 2", "16 0.002 2"],
    "minilm": ["64 0.01 1", "32 0.01 2", "16 0.01 2"],
}


@contextmanager
def daemon(arena, job, prefix=()):
    arena.clear()
    port, uri = servers.free_port(), servers.mongo_uri(arena.mongo_port)
    command = [*prefix, *PRODUCT_COMMAND, "daemon", *job, "--uri", uri, "--database", DATABASE]
    command += ["--state-dir", arena.state_dir, "--set", f"daemon.address=127.0.0.1:{port}"]
    with servers.running(command, "Ready.", {"PIPELINE_DAEMON__TOKEN": TOKEN}) as process:
        process.port = port
        yield process


def percentile(waits, share):
    return sorted(waits)[int(share * len(waits))] * 1000


def alone(arena, texts):
    with daemon(arena, job_flags("trivial")) as service:
        waits = call(service.port, texts, 1, SECONDS)[200]
    yield "One caller, a trivial job", f"median {percentile(waits, 0.5):.2f} ms"


def beside_bulk(arena, texts):
    def stored_a_second(wait):
        started, before = time.monotonic(), arena.db[RESULTS].estimated_document_count()
        outcome = wait()
        stored = arena.db[RESULTS].estimated_document_count() - before
        return stored / (time.monotonic() - started), outcome

    write_lines(path := arena.folder / "bulk.jsonl", ({"text": str(n)} for n in range(500_000)))
    with daemon(arena, JOBS["device"]) as service:
        measure([*PRODUCT_COMMAND, "submit", path, "--state-dir", arena.state_dir])
        time.sleep(SECONDS)
        full, _ = stored_a_second(lambda: time.sleep(3 * SECONDS))
        shared, waits = stored_a_second(lambda: call(service.port, texts, 1, 3 * SECONDS)[200])
    yield (
        "One caller while a submission fills the device",
        f"median {percentile(waits, 0.5):.0f} ms, with bulk work at {shared / full:.0%}",
    )


def flood(arena, texts):
    with daemon(arena, JOBS["minilm"]) as service:
        served = len(call(service.port, texts, CALLERS, SECONDS)[200]) / SECONDS
        peaks = []
        for _ in range(3):
            # Those who wait for an answer send nothing, so there are that many more callers.
            waits = call(service.port, texts, round(10 * served) + 512, SECONDS, pause=1.0)
            (memory := PeakMemory()).sample([service, *service.children(recursive=True)])
            peaks.append(memory.peak_bytes)
    offered = (len(waits[200]) + len(waits[429])) / SECONDS / served
    yield (
        f"{offered:.0f} times what MiniLM can serve",
        f"429 in a median of {percentile(waits[429], 0.5):.1f} ms; every other call answered, "
        f"{len(waits[200]) / SECONDS:.0f} a second; memory then grows {peaks[-1] / peaks[0]:.2f}×",
    )


def neighbours(arena, texts):
    """The service has 256 descriptors and 500 MB, and a record takes 4 ms."""

    def begun(port, length, body, more=""):
        connection = socket.create_connection(("127.0.0.1", port))
        head = f"POST /v1/call HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n{more}"
        with suppress(ConnectionError):
            connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode() + body)
        return connection

    def whole(port, records):
        body = json.dumps({"records": records}).encode()
        return begun(port, len(body), body)

    def zipped(port, body):
        body = gzip.compress(body)
        return begun(port, len(body), body, "Content-Encoding: gzip\r\n")

    kinds = {
        "300 idle connections": lambda port: [
            socket.create_connection(("127.0.0.1", port)) for _ in range(300)
        ],
        "a call of 12,000 records": lambda port: [whole(port, [{}] * 12_000)],
        "four calls of 256": lambda port: [whole(port, [{}] * 256) for _ in range(4)],
        "an unread reply of 140 MB": lambda port: [whole(port, [{"reply": 10**6}] * 140)],
        "three stalled uploads of 43 MiB": lambda port: [
            begun(port, 2**26, b" " * 43 * 2**20) for _ in range(3)
        ],
        "a gzip of 33 million records": lambda port: [
            zipped(port, b'{"records":[' + b"0," * 33_000_000 + b"0]}")
        ],
        "a gzip of one record with 22 million lists": lambda port: [
            zipped(port, b'{"records":[{"a":[' + b"[]," * 22_000_000 + b"[]]}]}")
        ],
    }
    job = [*job_flags("slow"), "--set", "limits.memory_bytes=500000000"]
    for name, start in kinds.items():
        with daemon(arena, job, ["prlimit", "--nofile=256"]) as service:
            call(service.port, texts, 1, 0.1, warm_up=0)
            connections = start(service.port)
            waits = call(service.port, texts, 1, 3, warm_up=0)
            for each in connections:
                each.close()
        median, refused = percentile(waits[200], 0.5), len(waits[429])
        yield f"One caller beside {name}", f"median {median:.0f} ms; {refused} refused"


def ours(arena, texts, model, _):
    with daemon(arena, JOBS[model]) as service:
        return call(service.port, texts, CALLERS, SECONDS)[200]


def litserve(arena, texts, model, settings):
    command = [sys.executable, "-m", "benchmarks.peers.lit_serve", port := servers.free_port()]
    with servers.running(command, "startup complete", {"BENCHMARK_SERVED": f"{model} {settings}"}):
        call(port, texts, CALLERS, 0)
        return call(port, texts, CALLERS, SECONDS)[200]


def celery(arena, texts, model, settings):
    (file := arena.folder / "texts.json").write_text(json.dumps(texts))
    environment = {"BENCHMARK_SERVED": f"{model} {settings}", "BENCHMARK_BROKER": arena.broker}
    command = [sys.executable, "-m", "benchmarks.peers.celery_calls"]
    with servers.running([*command, "worker"], "", environment):
        return json.loads(measure([*command, file, CALLERS, SECONDS], environment).output)


def against_peers(arena, texts, rounds):
    for model, choices in PEER_SETTINGS.items():
        best = {ours: ""}
        for peer in (litserve, celery):
            best[peer] = max(choices, key=lambda each: len(peer(arena, texts, model, each)))
        runs = [[who(arena, texts, model, best[who]) for who in best] for _ in range(rounds)]
        for who, own in zip(best, zip(*runs, strict=True), strict=True):
            rate = statistics.median(map(len, own)) / SECONDS
            p99 = statistics.median(percentile(waits, 0.99) for waits in own)
            name = f"{CALLERS} callers, {model}: {who.__name__} {best[who]}"
            yield name, f"{rate:,.0f} a second, p99 {p99:,.0f} ms"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parts = {each.__name__: each for each in (alone, beside_bulk, flood, neighbours, against_peers)}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    go_offline(needs_model=True, must_isolate=False)
    allow_many_open_files()
    texts = real_texts(2000)
    print("| Measured | Result |\n|---|---|")
    with open_arena(with_redis="against_peers" in arguments.parts) as arena:
        for part in map(parts.get, arguments.parts):
            for name, result in part(arena, texts, *[arguments.rounds] * (part is against_peers)):
                print(f"| {name} | {result} |", flush=True)


if __name__ == "__main__":
    main()
