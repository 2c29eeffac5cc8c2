"""Tokenises a corpus of any size on every core. With no `infer`, no device is used."""

from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from pipeline import Job


class Tokens(Job):
    shortest: int = 4

    @cached_property
    def tokenizer(self):
        return Tokenizer.from_pretrained("openai-community/gpt2")

    def preprocess_batch(self, records):
        encoded = self.tokenizer.encode_batch_fast([record["text"] for record in records])
        return [
            {"count": len(each), "tokens": np.array(each.ids, "<u2").tobytes()}
            if len(each) >= self.shortest
            else None
            for each in encoded
        ]
