"""Daft reads the file, and a pool of workers does all the steps on each chunk.

One function for all the steps spares Daft converting the items to Arrow between them.
"""

import daft

from benchmarks.peers.steps import CHUNK, process, run


@daft.cls(max_concurrency=run.workers, use_process=run.use_process)
class Worker:
    @daft.method.batch(return_dtype=daft.DataType.int64(), batch_size=CHUNK)
    def store(self, records):
        process(records.to_pylist())
        return [1] * len(records)


def main():
    frame = daft.read_json(run.input).into_batches(CHUNK)
    record = daft.functions.to_struct(*frame.columns)
    frame.select(Worker().store(record).alias("stored")).sum("stored").collect()


if __name__ == "__main__":
    main()
