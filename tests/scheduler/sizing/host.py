"""A host's costs, and records that flow through it at the rate that its real `Sizer` allows."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from pipeline.core.settings import Settings
from pipeline.host.gpus import Inventory
from pipeline.host.limits import Limit
from pipeline.pools.resources import Resources
from pipeline.protocol.messages import Credit, Usage
from pipeline.protocol.stages import Stage
from pipeline.scheduler.groups import Worker, WorkerGroup, WorkerState
from pipeline.scheduler.plan import make_plan
from pipeline.scheduler.sizer import Sizer
from tests.scheduler.sizing.device import GIB, Consumer, Costs, spread

TICK_SECONDS = 0.21
WORKERS_SHARE = 0.7  # Of the memory limit. The rest is for the queues.
MOST_SLOTS = 1024  # The most that a setting can ask for.
STAGES = tuple(Stage)


@dataclass(frozen=True)
class StageCosts:
    """For one record."""

    cpu_seconds: float
    wait_seconds: float
    server_rate: float = math.inf  # What it waits for serves no more, and less when crowded.

    @property
    def seconds(self):
        return self.cpu_seconds + self.wait_seconds

    def capacity(self, slots, processes):
        crowding = math.log2(max(1, slots / (self.server_rate * self.seconds)))
        served = self.server_rate / (1 + 0.03 * crowding)
        return min(slots / self.seconds, processes / self.cpu_seconds, served)

    def shifted(self, random):
        return StageCosts(*(each * spread(random, 1 / 3, 3) for each in vars(self).values()))


class Model(NamedTuple):
    """The consumers together, at their present settings."""

    rate: float
    cores: float  # Used at that rate.


@dataclass(frozen=True)
class Host:
    cores: int
    neighbours: float  # The cores that other programs take.
    memory_bytes: int
    worker_bytes: int
    start_seconds: float
    stages: dict
    devices: list
    thread_safe: bool = True

    @classmethod
    def drawn(cls, random):
        cores = random.choice([1, 2, 4, 8, 12, 16, 32, 48, 64, 96])
        gpus = random.choice([0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 8])
        # Costs lie around one rate, so that any stage may turn out to be the bottleneck.
        rate = cores * spread(random, 50, 500)

        def stage(cpu_share, most_waiting):
            cpu = cores * cpu_share * spread(random, 0.1, 1) / rate
            wait = spread(random, 0.2, most_waiting) / rate
            limited = random.random() < 0.3
            return StageCosts(cpu, wait, rate * spread(random, 0.5, 4) if limited else math.inf)

        waits = random.random() < 0.3
        stages = {
            "input": stage(0.05, 4),
            "preprocess": stage(1, min(100, 8 * cores) if waits else 0.2),
            "lookup": stage(0.2, 60),
            "write": stage(0.2, 20),
        }
        slowness = spread(random, 0.2, 2) / rate
        devices = [Costs.of_gpu(random, gpus * slowness) for _ in range(gpus)]
        return cls(
            cores,
            neighbours=0.0,
            memory_bytes=int((2 + cores * spread(random, 1, 8)) * GIB),
            worker_bytes=int(spread(random, 0.03, 0.2) * GIB),
            start_seconds=spread(random, 0.02, 1.5),
            stages=stages,
            devices=devices or [Costs.of_cpu(random, cores * slowness)],
            thread_safe=random.random() < 0.7,
        )

    def shifted(self, random):
        return replace(
            self,
            neighbours=self.cores * random.choice([0, 0, random.uniform(0, 0.5)]),
            stages={name: costs.shifted(random) for name, costs in self.stages.items()},
            devices=[costs.shifted(random) for costs in self.devices],
        )

    def model(self, costs, items, lanes, threads):
        rate = costs.rate(items, lanes, threads)
        launch, compute, _ = costs.phases(items, lanes, threads)
        return Model(rate, rate / items * (launch + compute * threads * (not costs.one_queue)))

    def rate(self, sizes, model):
        """Records a second with each stage's (slots, processes), and what sets that rate."""
        limits = {name: self.stages[name].capacity(*size) for name, size in sizes.items()}
        limits["infer"] = model.rate
        pool = self.stages["preprocess"]
        runnable = sizes["preprocess"][0] * pool.cpu_seconds / pool.seconds
        switching = 1 + 0.04 * math.log2(max(1, runnable / self.cores))
        cpu = sum(each.cpu_seconds for each in self.stages.values()) + model.cores / model.rate
        limits["cores"] = (self.cores - self.neighbours) / cpu / switching
        tightest = min(limits, key=limits.get)
        return limits[tightest], tightest

    def best_rate(self):
        """Tries the least workers for each of many rates, with each way to run the model."""
        best, target = 0.0, 1.0
        models = list(self._models())
        while True:
            sizes = {}
            for name, costs in self.stages.items():
                slots = min(MOST_SLOTS, math.ceil(target * costs.seconds))
                processes = max(math.ceil(target * costs.cpu_seconds), math.ceil(slots / 48))
                sizes[name] = slots, slots if name == "preprocess" else min(slots, processes)
            count = len(self.devices) + sum(processes for _, processes in sizes.values())
            if count * self.worker_bytes > WORKERS_SHARE * self.memory_bytes or target > 1e6:
                return best
            if best and target > 2 * best:
                return best
            best = max(best, *(self.rate(sizes, model)[0] for model in models))
            target = 1.02 * max(target, best)

    def _models(self):
        if self.devices[0].on_gpu:
            counts = range(1, 9) if self.thread_safe else (1, 2)
            bests = [max((*costs.best([n]), n) for n in counts) for costs in self.devices]
            pairs = zip(self.devices, bests, strict=True)
            each = [self.model(costs, items, lanes, 1) for costs, (_, items, lanes) in pairs]
            yield Model(*map(sum, zip(*each, strict=True)))
            return
        for lanes in range(1, min(32, self.cores) + 1) if self.thread_safe else [1]:
            for threads in range(1, self.cores // lanes + 1):
                if threads > self.cores // lanes - 3 or lanes == 1:
                    items = self.devices[0].best([lanes], threads)[1]
                    yield self.model(self.devices[0], items, lanes, threads)


class Running:
    """A run on a host, which may be changed under it."""

    def __init__(self, host, random, noise):
        self.host, self._random, self._noise = host, random, noise
        self.now = self._idle_seconds = 0.0
        self.consumers = [
            Consumer(costs, random, noise, 1, host.cores, host.thread_safe)
            for costs in host.devices
        ]
        gpus = Inventory([each.device for each in self.consumers if each.costs.on_gpu], "")
        resources = Resources(Limit(host.cores, ""), Limit(host.memory_bytes, ""), gpus)
        slots = make_plan(Settings(), resources, None).slots
        slots["infer"] = Limit(len(host.devices), "")
        self.stages = {name: WorkerGroup(name, slots[name].value) for name in STAGES}
        clocks = (lambda: self.now), (lambda: self._idle_seconds)
        self._sizer = Sizer(
            self.stages, Settings().workers, host.cores, host.memory_bytes, True, *clocks
        )
        self.history = {name: [] for name in host.stages}
        self.most_bytes = 0

    @property
    def finished(self):
        return sum(consumer.finished for consumer in self.consumers)

    def change(self, host):
        self.host = host
        for consumer, costs in zip(self.consumers, host.devices, strict=True):
            consumer.costs = costs

    def run(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self._tick()

    def _tick(self):
        host, ready = self.host, {name: self._staff(self.stages[name]) for name in STAGES}
        sizes = {
            name: (self.stages[name].slots if name != "preprocess" else count, count)
            for name, count in ready.items()
            if name != "infer"
        }
        if all(ready.values()):
            each = [
                host.model(one.costs, one.items, one.pace.lanes, one.pace.threads)
                for one in self.consumers
            ]
            model = Model(*map(sum, zip(*each, strict=True)))
            rate, tightest = host.rate(sizes, model)
            self._meter(rate, tightest, model, sizes)
            for consumer, own in zip(self.consumers, each, strict=True):
                consumer.run(TICK_SECONDS, TICK_SECONDS * rate * own.rate / model.rate)
        self.now += TICK_SECONDS
        self._sizer.review()
        for consumer, worker in zip(self.consumers, self.stages["infer"].workers, strict=True):
            consumer.pace.cores = self._sizer.consumer_cores
            worker.credit = Credit(streams=consumer.pace.lanes)
        for name, history in self.history.items():
            history.append(self._sizer._sizes[name].before or self.stages[name].slots)
        workers = sum(len(stage.workers) for stage in self.stages.values())
        self.most_bytes = max(self.most_bytes, workers * host.worker_bytes)

    def _staff(self, stage):
        """A worker's handle is the time at which it is ready."""
        del stage.workers[stage.processes :]
        usage = Usage(0.0, self.host.worker_bytes, False)
        while len(stage.workers) < stage.processes:
            stage.workers.append(Worker(self.now + self.host.start_seconds, stage, usage=usage))
        for worker in stage.workers:
            if worker.handle <= self.now:
                worker.move(WorkerState.READY)
        return sum(worker.state is WorkerState.READY for worker in stage.workers)

    def _meter(self, rate, tightest, model, sizes):
        host, records = self.host, rate * TICK_SECONDS
        used = {name: rate * costs.cpu_seconds for name, costs in host.stages.items()}
        used["infer"] = model.cores * rate / model.rate
        idle = host.cores - host.neighbours - sum(used.values())
        contended = tightest == "cores"
        if contended:  # The pool gives way first, but every stage waits for a core.
            tightest, idle = "infer" if used["infer"] > 2 * used["preprocess"] else "preprocess", 0
        self._idle_seconds += self._blurred(max(0, idle) * TICK_SECONDS)
        chunk = max(1, min(4096, 0.1 / host.stages["preprocess"].seconds))
        for name, stage in self.stages.items():
            meter = stage.meter
            meter.elapsed += TICK_SECONDS
            meter.cpu_seconds += self._blurred(used[name] * TICK_SECONDS)
            if name == "infer":
                continue
            costs, slots = host.stages[name], sizes[name][0]
            occupied = min(
                slots, self._blurred(rate * (costs.seconds + contended * costs.cpu_seconds))
            )
            occupied = slots if name == tightest else occupied
            meter.busy += TICK_SECONDS * occupied / stage.slots
            meter.backlog += TICK_SECONDS * (1 if name == tightest else (occupied / slots) ** 4 / 2)
            meter.records += records
            meter.tasks += records / max(1, min(chunk, 0.5 / costs.seconds))
            meter.task_seconds += self._blurred(occupied * TICK_SECONDS)

    def _blurred(self, value):
        return value * self._random.lognormvariate(0, self._noise)
