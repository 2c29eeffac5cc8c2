"""What the two classifying jobs share."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.jobs.base import ModelJob, check_into
from pipeline.jobs.options import NewerOptions
from pipeline.records.columns import rows_of

if TYPE_CHECKING:
    from pipeline.models.outputs import Labels


class LabellingJob(ModelJob):
    # Read these through `NewerOptions`, since a subclass may mean something else by them.
    into: str = ""
    scores: bool = False

    _newer_options = ("revision", "into", "scores")

    def _columns(self, inputs: list[Any]) -> dict[str, Any]:
        labels, into, with_every_score = self.__output
        columns = labels.columns(self._network(inputs), with_every_score)
        return {into: rows_of(columns)} if into else columns

    def _check_options(self) -> None:
        super()._check_options()
        if into := NewerOptions(self).value("into"):
            check_into(into, [self._reads()[0].partition(".")[0]])

    def _advice(self) -> str:
        if "_hub_model" not in vars(self):  # A subclass has loaded a model of its own.
            return ""
        labels, _, with_every_score = self.__output
        count = len(self._hub_model.card.labels)
        if labels.is_one_of_many or count == 1 or with_every_score:
            return super()._advice()
        return (
            f"{super()._advice()} The model scores each of its {count} labels by itself, and only "
            "the highest is stored. --option scores=true stores them all."
        ).strip()

    @cached_property
    def __output(self) -> "tuple[Labels, str, bool]":
        from pipeline.models.outputs import Labels

        newer = NewerOptions(self)
        return Labels(self._hub_model.card), newer.value("into"), newer.value("scores")
