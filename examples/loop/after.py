"""The same four functions, unchanged, as four stages that run at once."""

from before import count_past_orders, parse, save, score

from pipeline import Job

job = Job.from_functions(
    preprocess=parse, lookup=count_past_orders, infer=score, write=save, name="risks", key="id"
)
