"""The workload of `sync`: keeps the results in step with a source, for one version of the job."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from pipeline.core import log
from pipeline.core.errors import PipelineError, UsageError
from pipeline.host.loop import Steps
from pipeline.inputs.sources import STDIN, check_choice, is_stream, shown
from pipeline.protocol.orders import Source
from pipeline.runs.origins import origin_of
from pipeline.runs.sources.base import Place
from pipeline.service.workload import ServiceHost
from pipeline.state.ledger import Entry, Request
from pipeline.syncing.mirror import Mirror


class Sync:
    kind = "sync"

    def __init__(self, inputs: Sequence[str]) -> None:
        self._sources = [Source(path, shown(path), "") for path in map(os.path.abspath, inputs)]
        files = (each for each in self._sources if os.path.exists(each.path))
        if STDIN in inputs or any(is_stream(f) and not os.path.isdir(f.path) for f in files):
            raise UsageError("A pipe can be read only once. Give sync files, or pass --once.")
        self._is_first = True

    def work(self, service: ServiceHost) -> Steps[None]:
        session, ledger, presence = service.place
        settings = session.settings
        check_choice(settings.input, bool(self._sources))
        ledger.close_interrupted_runs(presence.target)
        request = Request(self._sources, settings.input, given=settings.given, mirror=True)
        source = origin_of(request, settings).digest.hex()
        number = ledger.add("run", replace(request, source=source))
        ledger.start(number, presence.target)
        mirror = Mirror(service, ledger.get(number), is_proven=not self._is_first)
        self._is_first = False
        try:
            yield from mirror.steps()
        except PipelineError as error:
            ledger.finish(number, "failed", error.exit_status, log.hide_passwords(str(error)))
            raise
        finally:
            ledger.save_progress(number, mirror.total)
            ledger.finish(number, "done", int(mirror.total.failed > 0))

    def owed(self, place: Place) -> list[Entry]:
        return []
