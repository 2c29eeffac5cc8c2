"""Names the bottleneck, and what would help."""

from collections.abc import Sequence

from msgspec import Struct

from pipeline.protocol.stages import Stage

_FULL = 0.8
_ALL = 0.85  # A run's start and end leave some of the cores idle.
_OUR_SHARE = 0.45  # With less, the cores are full of other programs' work.
_FIXES = {
    "lookup": "An index on the joined field, fewer fields or a nearer MongoDB",
    "write": "A faster disk or fewer indexes",
    "write hook": "A faster write hook",
}


class Shares(Struct, frozen=True):
    """How a stage's workers spent their time. The three shares add up to 1."""

    name: Stage
    workers: int
    busy: float
    starved: float
    blocked: float
    cores: float = 0.0  # Used on average.


def bottleneck(stages: Sequence[Shares]) -> Shares:
    """The busiest stage. Among near equals the last, as it holds the earlier ones back."""
    busiest = max(stage.busy for stage in stages)
    return [stage for stage in stages if stage.busy >= 0.95 * busiest][-1]


def greediest(stages: Sequence[Shares], cores: int, idle_cores: float) -> Shares | None:
    """If the cores are what holds the run back: the stage that uses most of them.

    A stage that is busy then may only be waiting for a core, its own or MongoDB's.
    """
    ours, slow = sum(stage.cores for stage in stages), bottleneck(stages)
    are_full = max(ours, cores - idle_cores) >= _ALL * cores and ours >= _OUR_SHARE * cores
    device_is_full = slow.name == Stage.INFER and slow.busy >= _ALL
    return max(stages, key=lambda stage: stage.cores) if are_full and not device_is_full else None


def verdict(
    stages: Sequence[Shares],
    cores: int,
    idle_cores: float,
    on_gpu: bool,
    custom_write: bool,
    unbatched: bool = False,
) -> str:
    """`idle_cores` is the host's: it tells a stage that lacks a core from one that waits.
    `unbatched`: `infer` is a function that takes one record, and no calls of it were joined.
    """
    greedy = greediest(stages, cores, idle_cores)
    slow = greedy or bottleneck(stages)
    device = "GPU" if on_gpu else "model"
    infer = next((stage for stage in stages if stage.name == Stage.INFER), None)
    waited = ""
    if infer is not None and slow is not infer:
        waited = f", and the {device} waited {1 - infer.busy:.0%} of the time"
    would_help = "would help; a faster GPU would not." if on_gpu and waited else "would help."
    busy = f"busy {slow.busy:.0%} of the time"
    ours = min(cores, sum(stage.cores for stage in stages))
    in_use = max(ours, cores - idle_cores)
    # A stage that never computes gains nothing from a core, however full they are.
    lacks_cores = in_use >= _FULL * cores * slow.busy and slow.cores >= 0.02 * slow.busy
    crowded = lacks_cores and in_use - ours >= 0.25 * cores
    more_cores = "More cores, or less other work on them," if crowded else "More cores"

    if greedy:
        others = f", and other programs such as MongoDB {in_use - ours:.1f}" * (
            in_use - ours >= 0.1
        )
        return (
            f"{slow.name} is the bottleneck: all the cores were full ({in_use:.1f} of {cores} "
            f"busy), and it used the most, {slow.cores:.1f}{others}{waited}. "
            f"More cores, or less work in {slow.name}, {would_help}"
        )
    if slow.busy < 0.25:
        return f"No stage was under load: the busiest, {slow.name}, was {busy}."
    if slow.name == Stage.INPUT:
        finding = f"reading and checking the records kept it {busy}"
        remedy = f"A faster source, plain JSON lines or a nearer MongoDB {would_help}"
    elif slow.name == Stage.INFER and unbatched:
        finding = f"it was {busy}, on one record at a time"
        remedy = "Joining its calls to the model with pipeline.batched would help."
    elif slow.name == Stage.INFER:
        finding = f"the {device} was {busy}" + ("" if on_gpu else ", on the CPU")
        remedy = (
            "A faster GPU, another one or a smaller model would help; more cores would not."
            if on_gpu
            else "A GPU or a smaller model would help."
        )
    elif slow.name != Stage.PREPROCESS:
        finding = f"its workers were {busy}"
        fix = _FIXES["write hook" if slow.name == Stage.WRITE and custom_write else slow.name]
        # MongoDB may be what fills the cores, and then the stage's own fix comes first.
        remedy = f"{fix} {would_help}" + (" So might more cores." if lacks_cores else "")
    elif lacks_cores or slow.cores >= 0.5 * min(slow.workers, cores) * slow.busy:
        finding = f"{in_use:.1f} of {cores} {'core' if cores == 1 else 'cores'} busy"
        if crowded:
            finding += f" ({in_use - ours:.1f} with other programs, such as MongoDB)"
        few = not lacks_cores and slow.workers < cores
        remedy = f"{'More workers.preprocess' if few else more_cores} {would_help}"
    else:
        finding = f"its workers were {busy}, mostly waiting and not computing"
        remedy = f"Faster files or services behind preprocess {would_help}"
    return f"{slow.name} is the bottleneck: {finding}{waited}. {remedy}"
