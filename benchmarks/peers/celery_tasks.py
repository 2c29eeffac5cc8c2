"""A Celery task per record through Redis, gathered into batches by celery-batches."""

import subprocess
import sys

import orjson
from celery import Celery
from celery_batches import Batches
from redis import Redis

from benchmarks.peers.steps import CHUNK, process, read_lines, run

FAILED = -1

app = Celery(broker=run.broker)
app.conf.update(
    task_ignore_result=True,
    task_protocol=1,  # the smaller message
    worker_prefetch_multiplier=0,  # unlimited, or a batch could never fill
    worker_enable_remote_control=False,
)
redis = Redis.from_url(run.broker)


@app.task(name="store", base=Batches, flush_every=CHUNK, flush_interval=1)
def store(requests):
    try:
        process([request.args[0] for request in requests])
    except Exception:
        redis.rpush("stored", FAILED)
        raise
    redis.rpush("stored", len(requests))


def send_and_wait():
    outstanding = 0
    with app.producer_or_acquire() as producer:
        for line in read_lines():
            store.apply_async((orjson.loads(line),), producer=producer)
            outstanding += 1
    while outstanding:
        if reply := redis.blpop("stored", timeout=1):
            if int(reply[1]) == FAILED:
                sys.exit("A batch failed.")
            outstanding -= int(reply[1])


def main():
    redis.flushdb()
    command = [sys.executable, "-m", "celery", "--app", __spec__.name, "--quiet", "worker"]
    alone = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    with subprocess.Popen([*command, f"--concurrency={run.workers}", *alone]) as worker:
        try:
            send_and_wait()
        finally:
            worker.terminate()


if __name__ == "__main__":
    main()
