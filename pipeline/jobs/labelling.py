"""What the two classifying jobs share."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.jobs.base import check_into
from pipeline.jobs.model import ModelBuiltIn, ModelJob
from pipeline.records.columns import rows_of
from pipeline.records.texts import paths_in

if TYPE_CHECKING:
    from pipeline.models.outputs import Labels


class LabellingBuiltIn(ModelBuiltIn):
    newer_options = ("revision", "into", "scores")

    def columns(self, inputs: list[Any]) -> dict[str, Any]:
        labels, into, with_every_score = self._output
        columns = labels.columns(self.network(inputs), with_every_score)
        return {into: rows_of(columns)} if into else columns

    def made_fields(self) -> tuple[str, ...]:
        if into := self.options.value("into"):
            return (into,)
        return ("label", "score", "scores") if self.options.value("scores") else ("label", "score")

    def check_options(self) -> None:
        super().check_options()
        if into := self.options.value("into"):
            check_into(into, [path.partition(".")[0] for path in paths_in(self.reads()[0])])

    def advice(self) -> str:
        if not self.has_hub_model:
            return ""
        labels, _, with_every_score = self._output
        count = len(self.hub_model.card.labels)
        if labels.is_one_of_many or count == 1 or with_every_score:
            return super().advice()
        return (
            f"{super().advice()} The model scores each of its {count} labels by itself, and only "
            "the highest is stored. --option scores=true stores them all."
        ).strip()

    @cached_property
    def _output(self) -> "tuple[Labels, str, bool]":
        from pipeline.models.outputs import Labels

        newer = self.options
        return Labels(self.hub_model.card), newer.value("into"), newer.value("scores")


class LabellingJob(ModelJob):
    # Read these through `NewerOptions`, since a subclass may mean something else by them.
    into: str = ""
    scores: bool = False
