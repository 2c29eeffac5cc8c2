"""`pipeline.batched`: code that takes one record, with its calls to the model joined."""
