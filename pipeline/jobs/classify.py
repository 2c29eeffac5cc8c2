"""The `classify` job: the likeliest label of each text."""

from functools import cached_property

from pipeline.jobs.labelling import LabellingBuiltIn, LabellingJob
from pipeline.jobs.text import TextBuiltIn, TextJob


class BuiltInClassify(TextBuiltIn, LabellingBuiltIn):
    task = "classify"


class Classify(TextJob, LabellingJob):
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    @cached_property
    def __built_in__(self) -> BuiltInClassify:
        return BuiltInClassify(self)
