"""Names the stage that held a run back, and says what would help."""

import os
import re
from collections.abc import Sequence

from msgspec import Struct

from pipeline.core import log
from pipeline.core.summary import Summary
from pipeline.policy.concurrency.limiter import REASONS
from pipeline.protocol.messages import Bound, Line, RemoteFigures
from pipeline.protocol.stages import Stage

_UNDER_LOAD = 0.25  # A stage that is busy for less of the time holds nothing back.
_SATURATED = 0.85  # This is under 1, as a run's start and end leave the cores and the device idle.
_CONTENDED = 0.8  # With this share of the cores in use, a worker may have to wait for one.
_OUR_SHARE = 0.45  # If we use less of the cores than this, it is other programs that fill them.
_LEAST_BUSY_SECONDS = 0.3  # Less than this may be only the cost of starting workers.
_LEAST_READING_SECONDS = 3.0  # The input stage also spends time on connecting to MongoDB.
_QUERY = re.compile(r"\bdb\b|(?<![\w.])join\(|pipeline\.join\(|\.(find_one|aggregate)\(")


class Shares(Struct, frozen=True):
    """How a stage's workers spent their time. The three shares add up to 1."""

    name: Stage
    workers: int
    busy: float
    starved: float
    blocked: float
    cores: float = 0.0  # How many the stage used on average.


class _Cores(Struct, frozen=True):
    """The host's cores, and how many of them were in use on average."""

    total: int
    ours: float
    in_use: float

    @property
    def others(self) -> float:
        return self.in_use - self.ours

    def are_too_few_for(self, stage: Shares) -> bool:
        # A stage that never computes gains nothing from a core, however full the cores are.
        computes = stage.cores >= 0.02 * stage.busy
        return computes and self.in_use >= _CONTENDED * self.total * stage.busy


def bottleneck(stages: Sequence[Shares]) -> Shares:
    """The busiest stage. Among near equals it is the last, which holds the earlier ones back."""
    busiest = max(stage.busy for stage in stages)
    return [stage for stage in stages if stage.busy >= 0.95 * busiest][-1]


def greediest(stages: Sequence[Shares], cores: int, idle_cores: float) -> Shares | None:
    """The stage that uses the most cores, if a lack of cores is what holds the run back.

    In that case the busiest stage may only be waiting for a core, for itself or for MongoDB.
    """
    usage, slow = _usage(stages, cores, idle_cores), bottleneck(stages)
    cores_are_full = usage.in_use >= _SATURATED * cores and usage.ours >= _OUR_SHARE * cores
    device_is_full = slow.name == Stage.INFER and slow.busy >= _SATURATED
    if device_is_full or not cores_are_full:
        return None
    return max(stages, key=lambda stage: stage.cores)


def too_little_work(summary: Summary, stages: Sequence[Shares], seconds: float) -> str | None:
    """What to say in place of a verdict, if the run did too little to support one.

    `seconds` is the time that the shares are of.
    """
    slow = bottleneck(stages)
    busy_seconds = slow.busy * seconds
    if not (summary.stored or summary.dropped or summary.removed):
        mostly_checked = slow.name == Stage.INPUT and summary.unchanged > summary.failed
        if not mostly_checked or busy_seconds < _LEAST_READING_SECONDS:
            return "Nothing was stored, so there is no bottleneck to name."
    if slow.busy >= _UNDER_LOAD and busy_seconds < _LEAST_BUSY_SECONDS:
        return "There was too little work to tell which stage is the slowest."
    return None


def verdict(
    stages: Sequence[Shares],
    cores: int,
    idle_cores: float,
    on_gpu: bool,
    custom_write: bool,
    unbatched: bool = False,
    hot_line: Line | None = None,
    remote: RemoteFigures | None = None,
) -> str:
    """A sentence that names the bottleneck, and one that says what would help.

    `idle_cores` is of the whole host. It tells a stage that lacks a core from one that waits.
    `unbatched` means that `infer` takes one record at a time, and that no calls were joined.
    `hot_line` is the line that took most of the bottleneck's time, if a profile found one.
    """
    usage, greedy = _usage(stages, cores, idle_cores), greediest(stages, cores, idle_cores)
    slow = greedy or bottleneck(stages)
    busy = f"busy {slow.busy:.0%} of the time"
    if not greedy and slow.busy < _UNDER_LOAD:
        return f"No stage was under load: the busiest, {slow.name}, was {busy}."

    finding, afterword = f"its workers were {busy}", ""
    if remote and slow.name == Stage.INFER:
        return f"infer is the bottleneck: {_on_remote(slow, remote, bool(greedy))}"
    if greedy:
        finding, remedy = _on_full_cores(slow, usage)
    elif slow.name == Stage.INPUT:
        finding = f"reading and checking the records kept it {busy}"
        remedy = "A faster source, plain JSON lines or a nearer MongoDB"
    elif slow.name == Stage.PREPROCESS:
        finding, remedy = _on_preprocess(slow, usage, busy)
    elif slow.name == Stage.INFER:
        return f"infer is the bottleneck: {_on_infer(slow, busy, on_gpu, unbatched)}"
    elif hot_line and not _QUERY.search(hot_line.code):
        place = f"{os.path.basename(hot_line.file)}:{hot_line.number}"
        remedy = f"Speeding up {place}, or moving that work out of {slow.name},"
    else:
        if slow.name == Stage.WRITE:
            remedy = "A faster write hook" if custom_write else "A faster disk or fewer indexes"
        elif hot_line:
            remedy = "An index on the joined field, fewer fields or a nearer MongoDB"
        else:
            remedy = "If its time goes to queries, an index, fewer fields or a nearer MongoDB"
            afterword = " `run --profile` names the slow line."
        # MongoDB may be what fills the cores, so the stage's own remedy comes first.
        if usage.are_too_few_for(slow):
            afterword = f" So might more cores.{afterword}"

    remedy += " would help"
    infer = next((stage for stage in stages if stage.name == Stage.INFER), None)
    if infer is not None and infer is not slow:
        device = "server" if remote else "GPU" if on_gpu else "model"
        finding += f", and the {device} waited {1 - infer.busy:.0%} of the time"
        if on_gpu:
            remedy += "; a faster GPU would not"
    return f"{slow.name} is the bottleneck: {finding}. {remedy}.{afterword}"


def _usage(stages: Sequence[Shares], cores: int, idle_cores: float) -> _Cores:
    ours = min(cores, sum(stage.cores for stage in stages))
    return _Cores(cores, ours, in_use=max(ours, cores - idle_cores))


def _on_full_cores(slow: Shares, usage: _Cores) -> tuple[str, str]:
    """Returns the finding and the remedy."""
    finding = (
        f"all the cores were full ({usage.in_use:.1f} of {usage.total} busy), "
        f"and it used the most, {slow.cores:.1f}"
    )
    if usage.others >= 0.1:
        finding += f", and other programs such as MongoDB {usage.others:.1f}"
    return finding, f"More cores, or less work in {slow.name},"


def _on_preprocess(slow: Shares, usage: _Cores, busy: str) -> tuple[str, str]:
    """Returns the finding and the remedy."""
    lacks_cores = usage.are_too_few_for(slow)
    mostly_computes = slow.cores >= 0.5 * min(slow.workers, usage.total) * slow.busy
    if not (lacks_cores or mostly_computes):
        finding = f"its workers were {busy}, mostly waiting and not computing"
        return finding, "Faster files or services behind preprocess"
    finding = f"{usage.in_use:.1f} of {log.amount(usage.total, 'core')} busy"
    if lacks_cores and usage.others >= 0.25 * usage.total:
        finding += f" ({usage.others:.1f} with other programs, such as MongoDB)"
        return finding, "More cores, or less other work on them,"
    if not lacks_cores and slow.workers < usage.total:
        return finding, "More workers.preprocess"
    return finding, "More cores"


def _on_remote(slow: Shares, remote: RemoteFigures, lacks_cores: bool) -> str:
    if lacks_cores or slow.cores >= _SATURATED:
        return (
            f"this host, not the server. Making the calls used {slow.cores:.1f} cores. "
            "Less work in infer, a lighter client or a faster core would help."
        )
    reason, calls = REASONS[remote.bound], log.amount(remote.calls_at_once, "call")
    if remote.bound in (Bound.CALLS_AT_ONCE, Bound.CALLS_PER_MINUTE):
        return f"{reason}. Raising it would help, if the server can take more."
    if remote.bound is Bound.UNKNOWN:
        return f"it waited for the server, whose limit had not shown at {calls} at once."
    if remote.bound is Bound.THROUGHPUT:
        return f"{reason} than {remote.calls_at_once:,}. A faster server would help."
    refused = log.amount(remote.refused, "call")
    return f"{reason}, and it refused {refused}. A higher limit on the server would help."


def _on_infer(slow: Shares, busy: str, on_gpu: bool, unbatched: bool) -> str:
    if unbatched:
        return (
            f"it was {busy}, on one record at a time. "
            "Joining its calls to the model with pipeline.batched would help."
        )
    if on_gpu:
        return (
            f"the GPU was {busy}. "
            "A faster GPU, another one or a smaller model would help; more cores would not."
        )
    if 0 < slow.cores < 0.05 * slow.busy:  # With exactly 0, its CPU time was never reported.
        return (
            f"it was {busy}, mostly waiting and not computing. "
            "Faster files or services behind infer would help."
        )
    return f"the model was {busy}, on the CPU. A GPU or a smaller model would help."
