from types import SimpleNamespace

import pytest

from pipeline.core.settings import DeviceSettings, Settings, WorkerSettings
from pipeline.protocol.messages import Credit, Device, Unusable
from pipeline.protocol.stages import Stage
from pipeline.scheduler.groups import Worker, WorkerGroup, WorkerState
from pipeline.scheduler.scheduler import Scheduler
from pipeline.scheduler.sizer import Sizer

GIB = 2**30
HELD_BACK = {"cpu": 1.0, "backlog": 1.0, "idle": 4.0, "load": 0.2, "free": 40}


@pytest.mark.parametrize(
    ("change", "consumers"),
    [
        ({}, 4),
        ({"cpu": 0.3}, 1),
        ({"backlog": 0.0}, 1),
        ({"idle": 0.1}, 1),
        ({"load": 0.95}, 1),
        ({"free": 3}, 1),
    ],
)
def test_only_a_consumer_held_back_by_its_python_gets_siblings(change, consumers):
    host, gpu, group, now = HELD_BACK | change, Device("GPU 0", "a"), WorkerGroup(Stage.INFER, 1), 0
    clocks = (lambda: now), (lambda: now * host["idle"])
    sizer = Sizer({Stage.INFER: group}, WorkerSettings(), 16, 64 * GIB, True, *clocks)
    credit = Credit(free_bytes=host["free"] * GIB, held_bytes=2 * GIB, device_load=host["load"])
    for now in range(1, 100):
        while len(group.workers) < group.slots:
            group.workers.append(Worker(now, group, gpu, WorkerState.READY, credit=credit))
        group.meter.elapsed += 1
        group.meter.backlog += host["backlog"]
        group.meter.cpu_seconds += host["cpu"] * group.slots
        sizer.review()
        group.slots += sizer.take_sibling() is gpu
    assert group.slots == consumers


@pytest.mark.parametrize("use", ["auto", "cuda"])
def test_a_sibling_that_cannot_start_is_done_without(caplog, use):
    gpu, group = Device("GPU 0", "a"), WorkerGroup(Stage.INFER, 2)
    scheduler = Scheduler.__new__(Scheduler)
    scheduler._settings = Settings(device=DeviceSettings(use=use))
    scheduler._staffing = SimpleNamespace(devices=[gpu, gpu], stop=lambda worker: None)
    scheduler._siblings, scheduler._may_add_siblings = [gpu], True
    scheduler._hear(Worker(1, group, gpu), Unusable("the card is in exclusive mode"))
    assert (scheduler.devices, group.slots, scheduler._may_add_siblings) == ([gpu], 1, False)
    assert "without the further consumer" in caplog.text and "NOT BEING USED" not in caplog.text
