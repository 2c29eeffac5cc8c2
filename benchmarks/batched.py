"""`pipeline.batched` against the same functions without it, and against `infer(items)`.

A job's rate counts its whole run, with start-up and the model's loading. A loop's does not.
"""

import functools
import gc
import os
import statistics
import tempfile
import time

import numpy as np

import pipeline
from benchmarks import servers, workloads
from benchmarks.isolation import locate_mongod
from pipeline.core.errors import Surroundings
from pipeline.definition.batched.joiner import Joiner
from pipeline.workers.attempts import blame_for

ROUNDS = 3
RECORDS = 20_000
SLOW_RECORDS = 300  # For what makes a call for each record.
FEATURES, WIDTH = 32, 512
BATCH = 256


def device(rows):
    workloads.hold_device(workloads.DEVICE_CALL_SECONDS + workloads.DEVICE_ITEM_SECONDS * len(rows))
    return rows[:, :1] * 2


@functools.cache
def keras_model():
    import keras

    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(WIDTH, "relu") for _ in range(3)]
    return keras.Sequential([keras.Input((FEATURES,)), *hidden, keras.layers.Dense(1)])


def keras_predict(rows):
    return keras_model().predict(rows, verbose=0)


@functools.cache
def torch_model():
    import torch

    torch.manual_seed(0)
    shapes = (FEATURES, WIDTH), (WIDTH, WIDTH), (WIDTH, WIDTH)
    hidden = [each for shape in shapes for each in (torch.nn.Linear(*shape), torch.nn.ReLU())]
    return torch.nn.Sequential(*hidden, torch.nn.Linear(WIDTH, 1)).eval()


def torch_predict(rows):
    return torch_model()(rows)


def features(record):
    return np.sin(np.arange(FEATURES, dtype=np.float32) + record["id"])


def on_arrays(predict):
    return lambda row: {"score": float(predict(row[None])[0, 0])}


def on_tensors(predict):
    def infer(row):
        import torch

        with torch.no_grad():
            return {"score": predict(torch.from_numpy(row)[None])[0, 0].item()}

    return infer


def from_functions(infer):
    return pipeline.Job.from_functions(preprocess=features, infer=infer, key="id")


class WholeBatches(pipeline.Job):
    key = "id"

    def preprocess(self, record):
        return features(record)

    def infer(self, items):
        return [{"score": float(row[0])} for row in device(np.stack(items))]


def records(count):
    return ({"id": n} for n in range(count))


def on_the_simulated_device():
    jobs = {
        "unbatched": (from_functions(on_arrays(device)), SLOW_RECORDS),
        "batched": (from_functions(on_arrays(pipeline.batched(device))), RECORDS),
        "infer(items)": (WholeBatches, RECORDS),
    }
    rates = {name: [] for name in jobs}
    with servers.mongod(locate_mongod()) as port, tempfile.TemporaryDirectory() as folder:
        os.environ[workloads.DEVICE_LOCK_VARIABLE] = f"{folder}/device"
        for turn, (name, (job, count)) in enumerate([*jobs.items()] * ROUNDS):
            flags = {"uri": servers.mongo_uri(port), "state_dir": folder, "collection": f"c{turn}"}
            started = time.perf_counter()
            assert pipeline.run(job, records(count), **flags).stored == count
            rates[name].append(count / (time.perf_counter() - started))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    for name, rate in medians.items():
        times = medians["batched"] / rate
        print(f"Simulated device, {name}: {rate:,.0f} records/s; batched is {times:.2f}× that")


def around_a_model(name, as_infer, predict, loop_records):
    infer = as_infer(predict)
    infer(features({"id": 0}))
    started = time.perf_counter()
    expected = [infer(features(record))["score"] for record in records(loop_records)]
    loop_rate = loop_records / (time.perf_counter() - started)

    job, count = from_functions(as_infer(pipeline.batched(predict))), 3 * RECORDS
    started = time.perf_counter()
    scores = [result["score"] for result in pipeline.map(job, records(count))]
    rate = count / (time.perf_counter() - started)
    distance = np.abs(np.subtract(scores[:loop_records], expected)).max()
    assert distance < 1e-5, distance
    print(
        f"{name}: the loop {loop_rate:,.0f} records/s, batched {rate:,.0f}, which is "
        f"{rate / loop_rate:.1f}×; the results differ by at most {distance:.0e}"
    )


def own_cost(name, as_infer):
    """CPU time around a model that costs nothing, less that of the record's own code."""
    rows = list(map(features, records(BATCH)))
    bare = as_infer(lambda rows: rows)
    joiner = Joiner(as_infer(pipeline.batched(lambda rows: rows)), Surroundings(blame_for, print))
    arguments = [(row,) for row in rows]
    gc.freeze()  # As a worker does.
    while joiner.one_at_a_time:
        joiner.run(arguments[:1])

    def microseconds(action):
        started = time.thread_time()
        action()
        return (time.thread_time() - started) / BATCH * 1e6

    costs = [
        microseconds(lambda: joiner.run(arguments)) - microseconds(lambda: list(map(bare, rows)))
        for _ in range(100)
    ]
    print(f"Our own cost with {name}: {statistics.median(costs):.1f} µs a record")


def main():
    on_the_simulated_device()
    own_cost("arrays", on_arrays)
    around_a_model("torch", on_tensors, torch_predict, RECORDS)
    import torch

    with torch.inference_mode():  # As a worker runs it.
        own_cost("tensors under no_grad", on_tensors)
    around_a_model("Keras predict", on_arrays, keras_predict, 50)


if __name__ == "__main__":
    main()
