"""Celery with celery-batches. `worker` runs the worker, and a count and seconds the callers."""

import json
import os
import sys
import threading
import time
from functools import cache

from celery import Celery
from celery_batches import Batches

from benchmarks.peers import served

app = Celery(broker=os.environ["BENCHMARK_BROKER"], backend=os.environ["BENCHMARK_BROKER"])
app.conf.update(worker_prefetch_multiplier=0, broker_pool_limit=None)
loaded = cache(served.load)


@app.task(name="answer", base=Batches, flush_every=served.BATCH, flush_interval=served.WAIT_SECONDS)
def answer(requests):
    results = loaded()([request.args[0] for request in requests])
    for request, result in zip(requests, results, strict=True):
        app.backend.mark_as_done(request.id, result, request=request)


def call(texts, callers, seconds):
    from benchmarks.callers import WARMING_SECONDS

    def caller(number):
        while (started := time.monotonic()) < begin + seconds:
            assert answer.delay(texts[(number := number + callers) % len(texts)]).get(120)
            if begin <= (now := time.monotonic()) < begin + seconds:
                waits.append(now - started)

    for result in [answer.delay(text) for text in texts[: 4 * served.BATCH]]:
        result.get(120)  # Each process loads its model.
    waits, begin = [], time.monotonic() + WARMING_SECONDS
    threads = [threading.Thread(target=caller, args=(n,)) for n in range(callers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return waits


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        quiet = "--without-gossip", "--without-mingle", "--without-heartbeat"
        app.worker_main(["worker", f"--concurrency={served.WORKERS}", *quiet])
    else:
        with open(sys.argv[1]) as file:
            print(json.dumps(call(json.load(file), int(sys.argv[2]), float(sys.argv[3]))))
