"""What makes a run a sync's pass: finding the results whose records have left the source."""

from collections.abc import Callable

from msgspec.structs import replace

from pipeline.host.loop import Steps
from pipeline.protocol.orders import Block, NoteJudgement, Query, Standing, Sweep, Swept
from pipeline.runs.origins import made_unmarked_results
from pipeline.runs.sources.base import RecordSource
from pipeline.syncing import removal


class Sweeper:
    """One serves all the passes of a sync. `withheld` and the rest are about the latest."""

    def __init__(self, on_judged: Callable[[Standing, bool], None] | None = None) -> None:
        """`on_judged` is told whose the results are, and whether the guard refuses."""
        self._on_judged = on_judged
        self._results_when_refused: int | None = None  # In case the catalog cannot be written.
        self.withheld = ""
        self.is_refused = self.owes_removals = False

    def judge(
        self, source: RecordSource, records: Query | list[Block], first_row: int
    ) -> Steps[None]:
        (session, ledger, presence), standing = source.place, source.standing
        self.withheld, self.is_refused, self.owes_removals = "", False, False
        scratch, are_files = str(presence.scratch), bool(source.request.input.files)
        swept = yield from session.ask(
            Sweep(records, presence.target, scratch, first_row, standing.sources, not are_files)
        )
        assert isinstance(swept, Swept)
        if b"" in swept.shares.keys() - standing.sources and made_unmarked_results(
            ledger, presence.target, source.request, session.settings
        ):
            standing = replace(standing, sources=standing.sources | {b""})
        if standing.results_when_refused is None:
            standing = replace(standing, results_when_refused=self._results_when_refused)
        most = session.settings.sync.max_removed_fraction
        self._swept, self._judgement = swept, removal.judge(swept.shares, standing, most)
        if swept.keyless:
            return
        own, results, _, is_refused = self._judgement
        self._results_when_refused = results if is_refused else None
        source.standing = replace(standing, sources=own)
        inherited = own - {standing.stamp.source}
        yield from session.ask(
            NoteJudgement(standing.stamp.source, inherited, self._results_when_refused)
        )
        if self._on_judged:
            self._on_judged(source.standing, is_refused)

    def leftovers(self, source: RecordSource, gap: str) -> list[Block]:
        session, swept = source.place.session, self._swept
        own, results, gone, is_refused = self._judgement
        if gap:
            self.withheld = f"Nothing was removed. {gap}"
        elif swept.keyless:
            self.withheld = (
                f"Nothing was removed, since {swept.keyless:,} of the records could not be read, "
                "and any result may be theirs. `pipeline failures` lists them."
            )
        elif gone and not source.records + source.waiting:
            self.withheld = "Nothing was removed. The source has no records."
        elif is_refused:
            self.is_refused = True
            self.withheld = _refusal(source, gone, results)
        else:
            if gone and session.info.custom_write:
                self.withheld = (
                    f"{gone:,} of the records are gone, but what the job's own write made of them "
                    "stays."
                )
            shares = (share for digest, share in swept.shares.items() if digest in own)
            return [*swept.failed, *(block for share in shares for block in share.blocks)]
        self.owes_removals = True
        return []


def _refusal(source: RecordSource, gone: int, results: int) -> str:
    most = source.place.session.settings.sync.max_removed_fraction
    advice = "If the source is still being filled, wait for that."
    if source.standing.is_filter_changed:
        advice = "The filter has changed. To keep both filters' results, use run, or one filter."
    return (
        f"Nothing was removed, since {gone:,} of {max(gone, results):,} results would go, and "
        f"sync.max_removed_fraction is {most:g}. {advice} If their records are meant to be gone, "
        "set it to 1."
    )
