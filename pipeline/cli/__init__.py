"""The `pipeline` command. Commands import what they need as they run, to keep start-up short."""

import gc
import os
import signal
import sys
import traceback

import typer

from pipeline.cli import (
    calling,
    developing,
    operating,
    results,
    running,
    searching,
    submitting,
    upkeep,
)
from pipeline.core import log
from pipeline.core.errors import PipelineError

app = typer.Typer(
    help="Push records through preprocess, lookup, infer and write, with nothing to tune.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in {
    "init": developing.init,
    "try": developing.try_,
    "run": running.run,
    "sync": running.sync,
    "plan": running.plan,
    "export": results.export,
    "search": searching.search,
    "jobs": upkeep.jobs,
    "recompute": upkeep.recompute,
    "remove": upkeep.remove,
    "failures": results.failures,
    "report": results.report,
    "retry": submitting.retry,
    "mongo": results.mongo,
    "daemon": operating.daemon,
    "submit": submitting.submit,
    "call": calling.call,
    "status": operating.status,
    "cancel": submitting.cancel,
    "install-service": operating.install_service,
}.items():
    app.command(name)(command)


def main() -> None:
    log.to_stderr()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A shell has its background jobs ignore SIGINT, but whoever sends it means it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        app(prog_name="pipeline")
    except PipelineError as error:
        log.complain(str(error))
        sys.exit(error.exit_status)
    except BrokenPipeError:
        os._exit(0)
    except Exception:  # Python would exit with 1, which here means that the work was finished.
        log.complain(traceback.format_exc())
        sys.exit(PipelineError.exit_status)
    finally:
        gc.freeze()  # Otherwise Python's last collection scans every module, for 0.1 s.
