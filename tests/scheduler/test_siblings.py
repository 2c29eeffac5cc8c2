import pytest

from pipeline.core.settings import WorkerSettings
from pipeline.protocol.messages import Credit, Device
from pipeline.protocol.stages import Stage
from pipeline.scheduler.crew import Crew, Worker, WorkerState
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
    host, gpu, crew, now = HELD_BACK | change, Device("GPU 0", "a"), Crew(Stage.INFER, 1), 0
    clocks = (lambda: now), (lambda: now * host["idle"])
    sizer = Sizer({Stage.INFER: crew}, WorkerSettings(), 16, 64 * GIB, True, *clocks)
    credit = Credit(free_bytes=host["free"] * GIB, held_bytes=2 * GIB, device_load=host["load"])
    for now in range(1, 100):
        while len(crew.workers) < crew.slots:
            crew.workers.append(Worker(now, crew, gpu, WorkerState.READY, credit=credit))
        crew.meter.elapsed += 1
        crew.meter.backlog += host["backlog"]
        crew.meter.cpu_seconds += host["cpu"] * crew.slots
        sizer.review()
        crew.slots += sizer.take_sibling() is gpu
    assert crew.slots == consumers
