"""Finds the results whose records have left the source, which makes a run a sync's pass."""

from collections.abc import Callable

from msgspec.structs import replace

from pipeline.host.loop import Steps
from pipeline.protocol.orders import Block, NoteJudgement, Query, Standing, Sweep, Swept
from pipeline.runs.origins import made_unmarked_results
from pipeline.runs.sources.base import RecordSource
from pipeline.syncing import removal

_UNMARKED = b""  # The source digest of results from a release whose marks named no source.


class Sweeper:
    """One sweeper serves all the passes of a sync. Its public attributes are of the latest pass."""

    def __init__(self, on_judged: Callable[[Standing, bool], None] | None = None) -> None:
        """`on_judged` gets the source's standing, and whether the removals were refused."""
        self._on_judged = on_judged
        self._results_when_refused: int | None = None  # In case the catalog cannot be written.
        self.withheld = ""
        self.is_refused = self.owes_removals = False

    def judge(
        self, source: RecordSource, records: Query | list[Block], first_row: int
    ) -> Steps[None]:
        (session, ledger, presence), standing = source.place, source.standing
        self.withheld, self.is_refused, self.owes_removals = "", False, False
        swept = yield from session.ask(
            Sweep(
                records=records,
                target=presence.target,
                scratch=str(presence.scratch),
                first_row=first_row,
                sources=standing.sources,
                needs_every_key=not source.request.input.files,
            )
        )
        assert isinstance(swept, Swept)
        has_unclaimed = _UNMARKED in swept.shares and _UNMARKED not in standing.sources
        if has_unclaimed and made_unmarked_results(
            ledger, presence.target, source.request, session.settings
        ):
            standing = replace(standing, sources=standing.sources | {_UNMARKED})
        if standing.results_when_refused is None:
            standing = replace(standing, results_when_refused=self._results_when_refused)
        most = session.settings.sync.max_removed_fraction
        self._swept, self._judgement = swept, removal.judge(swept.shares, standing, most)
        if swept.keyless:  # Any result may be of a record that could not be read.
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
        """The keys whose results are to be removed. `gap` says what could not be read."""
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
