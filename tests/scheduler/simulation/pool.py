"""The fake pool. It holds the scheduler to what real pools and workers rely on."""

import itertools
import weakref
from collections import Counter

from pipeline.host.gpus import Inventory
from pipeline.host.limits import Limit
from pipeline.pools.resources import Resources
from pipeline.protocol import messages as said
from pipeline.protocol.stages import Priority, Stage, stages_of
from pipeline.records.chunk import Chunk
from tests.scheduler.simulation.processes import ITEMS_TO_HOLD, Process


class Parcel:
    """Like a real one, it holds its memory for as long as anything refers to it."""

    def __init__(self, records, queue):
        self.records, self.queue = records, queue  # Where it waits, until it is first sent on.
        self.lost = False


class FakePool:
    def __init__(self, world, info):
        chance = world.chance
        self.world, self.info, self.elastic = world, info, not world.one_in(4)
        self.cores, self.memory_bytes = chance.choice([1, 2, 4, 8]), chance.choice([2**29, 2**35])
        self.gpus = [
            said.Device(f"GPU {n}", f"GPU-{n}", 2**34, 2**33) for n in range(chance.randrange(3))
        ]
        self.unusable = [gpu for gpu in self.gpus if world.one_in(8)]
        self.costs = {
            stage: (chance.choice([0.001, 0.02, 0.3]), chance.choice([1e-5, 1e-3, 1e-2]))
            for stage in Stage
        }
        self.outage_until = 0.0
        self.staged = {}  # Each caller's records, by the folder of its blocks.
        self.processes, self.buried = [], []
        self.parcels = weakref.WeakValueDictionary()
        self.orders_sent = Counter()
        self.failed_starts = Counter()
        self._route = [Stage.INPUT, *stages_of(info.hooks), Stage.WRITE]
        self._numbers = itertools.count()
        self._events = []
        self._most_under_way = Counter()

    def resources(self, needs_device):
        return Resources(Limit(self.cores, ""), Limit(self.memory_bytes, ""), Inventory(self.gpus))

    def start(self, role):
        alike = [each for each in self.processes if each.stage is role.stage]
        if role.device:
            assert role.device not in [each.role.device for each in alike], "two on one device"
        if role.stage is Stage.WRITE and self.info.serial_write:
            assert not alike, "a write that is not thread_safe runs in two processes"
        self.processes.append(process := Process(self, role))
        return process

    def send(self, process, message):
        assert process in self.processes, "a message to the dead"
        if isinstance(message, said.Task | said.InputTask):
            assert process.ready and not process.stopped, "a task for a worker that takes none"
            alike = (each for each in self.processes if each.stage is process.stage)
            under_way = 1 + sum(len(each.unanswered) + each.unheard for each in alike)
            self._most_under_way |= {process.stage: under_way}
            company = [*process.unanswered.values(), message]
            isolated = any(getattr(each, "isolated", False) for each in company)
            assert len(company) == 1 or not isolated, "an isolated task has company"
        if isinstance(message, said.InputTask):
            self.orders_sent[repr(message.order)] += 1
        elif isinstance(message, said.Task):
            assert message.pick, "an empty task"
            caller = message.parcel.records[0].caller
            assert (message.priority, message.destination) == caller.manner, "another feed's task"
            assert not caller.is_cancelled, "a cancelled feed's work goes on"
            assert not (caller.is_held and process.stage is Stage.WRITE), "a held feed writes"
            message.parcel.queue = None
        process.receive(message)

    def stop(self, process, gently=False):
        process.stopped = True
        self.world.after(
            self.world.chance.random() / (1 if gently else 50), process.die, "innocent"
        )

    def hold(self, chunk):
        parcel = self.parcel(chunk.values, Stage.INPUT, len(chunk.values))
        if chunk.values[0].was_lost:  # It is put in again whether or not there is room.
            parcel.queue = None
        return parcel

    def open(self, parcel):
        parcel.queue, blank = None, [None] * len(parcel.records)
        rows = [each.row for each in parcel.records]
        return None if parcel.lost else Chunk(rows, blank, blank, blank, parcel.records)

    def rest(self):
        pass

    def poll(self):
        events, self._events = self._events, []
        return events

    def parcel(self, records, made_in, items):
        following = self._route[self._route.index(made_in) + 1] if items else Stage.WRITE
        parcel = Parcel(records, (following, records[0].caller.manner[0]))
        self.parcels[next(self._numbers)] = parcel
        return parcel

    def arrive(self, process, event):
        self._events.append((process, event))
        process.unheard -= isinstance(event, said.Processed)
        if isinstance(event, said.Ready) and not process.stopped:
            self.failed_starts[process.stage] = 0
        elif isinstance(event, said.Fatal):
            for task in process.unanswered.values():
                task.parcel.records[0].caller.may_fail = True
        elif isinstance(event, said.Died):
            process.unanswered.clear()
            self.processes.remove(process)
            self.buried = [*self.buried[-3:], process]

    def check_bounds(self, slots, feeds):
        """A queue is full at 8 chunks and one a slot. What is under way still joins it."""
        for process in self.processes:
            tasks = process.unanswered.values()
            if process.stage is Stage.INFER and process.alive:
                bulk = [each.items for each in tasks if each.priority is Priority.BULK]
                assert sum(bulk) - 2 * max(bulk, default=0) <= 2 * ITEMS_TO_HOLD, (
                    "a consumer is flooded"
                )
        waiting = Counter(each.queue for each in self.parcels.values() if each.queue)
        for (stage, priority), count in waiting.items():
            earlier = sum(
                map(self._most_under_way.__getitem__, self._route[: self._route.index(stage)])
            )
            most = 8 + earlier + slots[stage]
            if stage is Stage.PREPROCESS:  # Each reader and each feed may put in its share.
                most += slots[Stage.INPUT] + slots[stage] * (feeds - 1)
            assert count <= most, f"{count} chunks of {priority.name} wait for {stage}"
