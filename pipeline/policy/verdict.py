"""Names the bottleneck, and what would help."""

from collections.abc import Sequence

from msgspec import Struct


class Shares(Struct, frozen=True):
    """How a stage's workers spent their time. The three shares add up to 1."""

    name: str
    workers: int
    busy: float
    starved: float
    blocked: float
    cores: float = 0.0  # Used on average.


def bottleneck(stages: Sequence[Shares]) -> Shares:
    """The busiest stage. Among near equals the last, as it holds the earlier ones back."""
    busiest = max(stage.busy for stage in stages)
    return [stage for stage in stages if stage.busy >= 0.95 * busiest][-1]


def verdict(stages: Sequence[Shares], cores: int, on_gpu: bool, custom_write: bool) -> str:
    slow = bottleneck(stages)
    device = "GPU" if on_gpu else "model"
    infer = next((stage for stage in stages if stage.name == "infer"), None)
    waited = ""
    if infer is not None and slow is not infer:
        waited = f", and the {device} waited {1 - infer.busy:.0%} of the time"
    gpu_no_help = "; a faster GPU would not" if on_gpu and waited else ""
    busy = f"busy {slow.busy:.0%} of the time"
    cores_full = sum(stage.cores for stage in stages) >= 0.7 * cores
    computes = slow.cores >= 0.5 * min(slow.workers, cores) * slow.busy or cores_full

    if slow.busy < 0.25:
        return f"No stage was under load: the busiest, {slow.name}, was {busy}."
    if slow.name == "input":
        finding = f"reading and checking the records kept it {busy}"
        remedy = f"A faster source, plain JSON lines or a nearer MongoDB would help{gpu_no_help}."
    elif slow.name == "preprocess" and computes:
        finding = f"{min(slow.cores, cores):.1f} of {cores} cores busy"
        more = "More cores" if cores_full or slow.workers >= cores else "More workers.preprocess"
        remedy = f"{more} would help{gpu_no_help}."
    elif slow.name == "preprocess":
        finding = f"its workers were {busy}, mostly waiting and not computing"
        remedy = f"Faster files or services behind preprocess would help{gpu_no_help}."
    elif slow.name == "infer":
        finding = f"the {device} was {busy}" + ("" if on_gpu else ", on the CPU")
        remedy = (
            "A faster GPU, another one or a smaller model would help; more cores would not."
            if on_gpu
            else "A GPU or a smaller model would help."
        )
    else:
        finding = f"its workers were {busy}"
        fixes = {
            "lookup": "An index on the joined field, fewer fields or a nearer MongoDB",
            "write": "A faster write hook" if custom_write else "A faster disk or fewer indexes",
        }
        remedy = f"{'More cores' if cores_full else fixes[slow.name]} would help{gpu_no_help}."
    return f"{slow.name} is the bottleneck: {finding}{waited}. {remedy}"
