"""What a run did."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pipeline.core.log import amount

COUNTS = ("records", "stored", "unchanged", "dropped", "duplicate", "failed")
OUTSIDE_THE_SUM = ("removed", "reused")
TOKEN_KINDS = ("input", "output")


@dataclass
class Summary:
    """Counts are of records: `records = stored + unchanged + dropped + duplicate + failed`."""

    records: int = 0
    stored: int = 0
    unchanged: int = 0
    dropped: int = 0
    duplicate: int = 0
    failed: int = 0
    seconds: float = 0.0
    bottleneck: str | None = None
    verdict: str = field(default="", repr=False)
    stages: list[dict[str, Any]] = field(default_factory=list, repr=False)
    hot_lines: list[dict[str, Any]] | None = field(default=None, repr=False)  # If profiled.
    removed: int = 0  # Records that have left the source, so they are outside the sum.
    reused: int = 0  # Items whose results did not need the model. They too are outside it.
    tokens: dict[str, int] | None = field(default=None, repr=False)  # Only `prompt` has them.

    @property
    def finished(self) -> int:
        return self.stored + self.unchanged + self.dropped + self.duplicate + self.failed

    def add_tokens(self, more: Mapping[str, int]) -> None:
        before = self.tokens or {}
        self.tokens = {kind: before.get(kind, 0) + more.get(kind, 0) for kind in TOKEN_KINDS}

    def as_json(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in (*COUNTS, *OUTSIDE_THE_SUM)}
        hot = {} if self.hot_lines is None else {"hot_lines": self.hot_lines}
        if self.tokens is not None:
            counts["tokens"] = self.tokens
        return {**counts, "seconds": round(self.seconds, 3), "bottleneck": self.bottleneck, **hot}

    def __str__(self) -> str:
        shown = [
            name for name in (*COUNTS[1:], "removed") if getattr(self, name) or name == "stored"
        ]
        counts = ", ".join(f"{getattr(self, name):,} {name}" for name in shown)
        noun = "record" if self.records == 1 else "records"
        reused = f" Reused {amount(self.reused, 'result')}." if self.reused else ""
        tokens = ""
        if self.tokens and any(self.tokens.values()):
            tokens = " Tokens: {input:,} in, {output:,} out.".format_map(self.tokens)
        return f"{self.records:,} {noun} in {self.seconds:.1f} s: {counts}.{reused}{tokens}"
