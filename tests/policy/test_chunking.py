from types import SimpleNamespace

from pipeline.policy.chunking import Cost, chunk_records
from pipeline.protocol.messages import Return
from pipeline.protocol.stages import Priority, Stage
from pipeline.scheduler.feed import Feed
from pipeline.scheduler.flow import Flow
from pipeline.scheduler.groups import Work, WorkerGroup


def test_chunks_start_small_and_are_bounded_by_time_and_bytes():
    def size(seconds, nbytes):
        return chunk_records({"preprocess": Cost().plus(1000, seconds, nbytes)}, 10**6, 2, 600)

    assert chunk_records({"preprocess": Cost()}, 10**6, 2, 600) == 1
    assert size(0.001, 1000) == 4096
    assert size(10, 1000) == 25
    assert size(0.001, 1000 * 2**20) == 24


def test_the_last_block_is_not_cut_into_crumbs():
    group = WorkerGroup(Stage.PREPROCESS, 2)
    group.cost = Cost().plus(4096, 4.0, 4096)
    flow, sizes = Flow(SimpleNamespace(), [WorkerGroup(Stage.INPUT, 1), group], 2**30, 600), []
    queue, feed = group.queues[Priority.BULK], Feed(flow, Priority.BULK, Return(), False)
    queue.append(Work(feed, rows=range(4096), pick=range(4096)))
    while queue:
        sizes.append(len(flow._trimmed(group, queue.popleft()).pick))
    assert sum(sizes) == 4096 and len(sizes) < 30 and sizes[-1] < sizes[0] / 4
