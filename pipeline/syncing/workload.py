"""The workload of `sync`: keeps the results in step with a source, for one version of the job."""

import os
from collections.abc import Sequence

from pipeline.core.errors import UsageError
from pipeline.host.loop import Steps
from pipeline.inputs.sources import STDIN, check_choice, is_stream, shown
from pipeline.protocol.orders import Source
from pipeline.runs.enrolment import begin_run
from pipeline.runs.sources.base import Place
from pipeline.service.workload import ServiceHost
from pipeline.state.ledger import Entry, Request
from pipeline.syncing.mirror import Mirror


class Sync:
    kind = "sync"

    def __init__(self, inputs: Sequence[str]) -> None:
        self._sources = [Source(path, shown(path), "") for path in map(os.path.abspath, inputs)]
        if STDIN in inputs or any(map(_is_pipe, self._sources)):
            raise UsageError("A pipe can be read only once. Give sync files, or pass --once.")
        self._is_reloaded = False

    def work(self, service: ServiceHost) -> Steps[None]:
        session, ledger, _ = service.place
        settings = session.settings
        check_choice(settings.input, bool(self._sources))
        request = Request(self._sources, settings.input, given=settings.given, mirror=True)
        entry = begin_run(service.place, request)
        mirror = Mirror(service, entry, has_read_source=self._is_reloaded)
        self._is_reloaded = True
        try:
            yield from mirror.steps()
        except Exception as error:
            ledger.fail(entry.id, error)
            raise
        finally:
            summary = mirror.sum_up()
            ledger.save_progress(entry.id, summary)
            ledger.finish(entry.id, "done", int(summary.failed > 0))  # Unless it has just failed.

    def owed(self, place: Place) -> list[Entry]:
        return []


def _is_pipe(source: Source) -> bool:
    return os.path.exists(source.path) and not os.path.isdir(source.path) and is_stream(source)
