"""Runs one contender on one workload, from a clean start to verified results."""

import json
import os
import shutil
import sys
import tempfile
import timeit
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pymongo import MongoClient

from benchmarks import servers
from benchmarks.isolation import locate_mongod
from benchmarks.measure import measure
from benchmarks.peers.closeness import verify_closely
from benchmarks.records import PRODUCT_COUNT, make_records, product, write_lines
from benchmarks.verify import verify
from benchmarks.workloads import BUSY_STEPS_VARIABLE, DEVICE_LOCK_VARIABLE, RESULTS, busy_sum

PRODUCT_FLAGS = {
    "pipeline": [],
    "pipeline-stack": ["--job", "benchmarks/jobs/stacked.py"],
    "pipeline-ray": ["--engine", "ray"],
    "pipeline-fastest": ["--option", "precision=fastest"],
    "pipeline-int8": ["--option", "precision=int8"],
}
PEER_MODULES = {
    "spdl": "spdl_pipeline",
    "batched": "batched_loop",
    "dataloader": "torch_dataloader",
    "daft": "daft_frame",
    "ray": "ray_data",
    "celery": "celery_tasks",
    "loop": "plain_loop",
    "onnxruntime": "onnx_runtime",
    "openvino": "open_vino",
    "openvino-float32": "open_vino",
}
RUNTIMES = {"onnxruntime", "openvino", "openvino-float32"}
ONLY_ON = dict.fromkeys(["pipeline-fastest", "pipeline-int8", *RUNTIMES], "embed")
ONLY_ON["pipeline-stack"] = "arrays"
LEAST_COSINES = {"pipeline-fastest": 0.999, "openvino": 0.999, "pipeline-int8": 0.98}
PRODUCT_COMMAND = [sys.executable, "-m", "pipeline"]
DATABASE = "benchmark"
BUSY_SECONDS = 0.0004


def calibrate_busy_steps():
    """How many steps of `busy_sum` take 0.4 ms on an undisturbed core."""
    steps = 10_000
    fastest = min(timeit.repeat(lambda: busy_sum(50, steps), number=1, repeat=1000))
    return round(steps * BUSY_SECONDS / fastest)


def job_flags(workload):
    return ["--job", f"benchmarks/jobs/{workload}.py"]


class Arena:
    def __init__(self, folder, mongo_port, redis_port):
        self.folder = folder
        self.state_dir = folder / "state"
        self.mongo_port = mongo_port
        self.broker = f"redis://127.0.0.1:{redis_port}/0"
        self.db = MongoClient(servers.mongo_uri(mongo_port))[DATABASE]
        self.db.products.insert_many(product(number) for number in range(PRODUCT_COUNT))

    def input_file(self, workload, count):
        path = self.folder / f"{workload}-{count}.jsonl"
        if not path.exists():
            write_lines(path, make_records(workload, count))
        return path

    def converted_model(self, runtime):
        folder = self.folder / runtime
        if not folder.exists():
            folder.mkdir()
            measure([sys.executable, "-m", "benchmarks.peers.exported", runtime, folder])
        return str(folder)

    def clear(self):
        for name in self.db.list_collection_names():
            if name != "products":
                self.db.drop_collection(name)
        shutil.rmtree(self.state_dir, ignore_errors=True)

    def run(
        self,
        contender,
        workload,
        count,
        settings=None,
        *,
        watcher=None,
        port=None,
        clear=True,
        flags=(),
    ):
        if clear:
            self.clear()
        path = self.input_file(workload, count)
        uri = servers.mongo_uri(port or self.mongo_port)
        if contender in PRODUCT_FLAGS:
            command = [*PRODUCT_COMMAND, "run", path, *job_flags(workload), "--uri", uri]
            command += ["--database", DATABASE, "--state-dir", self.state_dir, "--json"]
            measurement = measure([*command, *PRODUCT_FLAGS[contender], *flags], watcher=watcher)
        else:
            run = {"workload": workload, "input": str(path), "uri": uri, "database": DATABASE}
            run |= {"broker": self.broker, "contender": contender, **(settings or {})}
            if contender in RUNTIMES:
                run["converted"] = self.converted_model(contender)
            command = [sys.executable, "-m", f"benchmarks.peers.{PEER_MODULES[contender]}"]
            measurement = measure(command, {"BENCHMARK_RUN": json.dumps(run)}, watcher)
        if contender in LEAST_COSINES:
            verify_closely(self.db[RESULTS], workload, count, LEAST_COSINES[contender])
        else:
            verify(self.db[RESULTS], workload, count)
        return measurement


@contextmanager
def open_arena(*, with_redis):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        os.environ[BUSY_STEPS_VARIABLE] = str(calibrate_busy_steps())
        os.environ[DEVICE_LOCK_VARIABLE] = str(folder / "device.lock")
        os.environ["RAY_TMPDIR"] = str(folder)
        mongo_port = stack.enter_context(servers.mongod(locate_mongod()))
        redis_port = stack.enter_context(servers.redis()) if with_redis else None
        arena = Arena(folder, mongo_port, redis_port)
        stack.callback(arena.db.client.close)
        yield arena
