"""The `classify` job: the likeliest label of each text."""

from pipeline.jobs.labelling import LabellingJob
from pipeline.jobs.text import TextJob


class Classify(TextJob, LabellingJob):
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    _model_task = "classify"
