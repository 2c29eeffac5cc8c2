"""The same four functions, unchanged, as four stages that run at once. The model gets batches."""

import before

from pipeline import Job, batched

before.predict = batched(before.predict)  # In your own script, put @batched above it.

job = Job.from_functions(
    preprocess=before.parse,
    lookup=before.count_past_orders,
    infer=before.score,
    write=before.save,
    name="risks",
    key="id",
)
