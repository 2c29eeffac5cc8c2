"""The process that answers searches, so that none of them holds up a call or a sync."""

import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy
from pymongo.errors import ExecutionTimeout, PyMongoError
from setproctitle import setproctitle

from pipeline.core import log
from pipeline.core.errors import PipelineError, UsageError, describe
from pipeline.host import processes
from pipeline.host.channel import WorkerEnd
from pipeline.mongo.client import connect
from pipeline.mongo.extended_json import result_bytes
from pipeline.mongo.filters import as_failed_read, parse_filter, refuse_javascript
from pipeline.mongo.vector_batches import Document, OtherVectors
from pipeline.runs.hits import RERANKED, Shown, reranked, shown_hit
from pipeline.service.searches.candidates import Candidates
from pipeline.service.searches.following import Follower
from pipeline.service.searches.messages import Searched, SearchSetup, ToSearch

FILTER_SECONDS = 10
_THREADS = 8
_NICENESS = 5


class Searcher:
    def __init__(self, setup: SearchSetup) -> None:
        self._setup, self._candidates = setup, Candidates()
        self.follower = Follower(connect(setup.mongo), setup)

    def answer(self, search: ToSearch) -> Searched:
        where: Document = {}
        failure: PipelineError
        try:
            refuse_javascript(where := parse_filter(search.where))
            body = result_bytes({"results": self._hits(search, where)})
            return Searched(search.number, 200, body)
        except ExecutionTimeout:
            failure = UsageError(
                f"The filter took MongoDB over {FILTER_SECONDS} s. Index the fields that it reads."
            )
        except PyMongoError as error:
            failure = as_failed_read(error, where)
        except PipelineError as error:
            failure = error
        except OtherVectors as evidence:
            return Searched(search.number, 500, f"Some vectors are another model's: {evidence}.")
        except Exception as error:
            log.warn(f"a search failed:\n{traceback.format_exc()}")
            return Searched(search.number, 500, log.hide_passwords(describe(error)))
        status = 400 if isinstance(failure, UsageError) else 503
        return Searched(search.number, status, log.hide_passwords(str(failure)))

    def _hits(self, search: ToSearch, where: Document) -> list[Shown]:
        setup, matrix, vector = self._setup, self.follower.matrix, numpy.array(search.vector)
        stored = self.follower.stored(where)
        stored.most_ms = round(1000 * FILTER_SECONDS) if where else None
        count = max(search.limit, RERANKED) if search.rerank else search.limit
        if matrix and matrix.size == len(vector):
            text = search.where if where else ""
            found = self._candidates.nearest(matrix, stored, vector, count, text)
        else:
            best = stored.nearest(vector, count)
            fetched = zip(best, stored.fetch([hit.id for hit in best]), strict=True)
            found = [(hit.score, document) for hit, document in fetched if document]
        hits = [shown_hit(score, document, stored.field) for score, document in found]
        if search.rerank:
            hits = reranked(hits, search.query, setup.info, setup.reranker)
        return hits[: search.limit]


def main() -> None:
    descriptor, lifeline = map(int, sys.argv[1:])
    processes.arm_lifeline(lifeline, os.getpid())
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Accepted searches are answered before a stop.
    processes.volunteer_for_memory_killer()
    os.nice(_NICENESS)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    setproctitle("pipeline: search")
    log.to_stderr()
    channel = WorkerEnd(descriptor)
    searcher, threads = Searcher(channel.receive()), ThreadPoolExecutor(_THREADS)

    def follow() -> None:
        try:
            searcher.follower.follow_forever()
        finally:  # Vectors that are no longer kept current must not be searched.
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
    while True:
        threads.submit(lambda search: channel.send(searcher.answer(search)), channel.receive())
