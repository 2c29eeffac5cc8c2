"""What sentence-transformers' `encode` does for MiniLM, for a host that lacks that library."""

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.workloads import MODEL_MAX_TOKENS


class TransformersEncoder:
    def __init__(self, model, device):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModel.from_pretrained(model).to(device).eval()

    def to(self, dtype):
        self.model.to(dtype)
        return self

    @torch.inference_mode()
    def encode(self, texts, batch_size):
        order, vectors = np.argsort([-len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            inputs = self.tokenizer(
                [texts[at] for at in order[start : start + batch_size]],
                padding=True,
                truncation=True,
                max_length=MODEL_MAX_TOKENS,
                return_tensors="pt",
            ).to(self.model.device)
            states = self.model(**inputs)[0] * inputs["attention_mask"][..., None]
            vectors.append(torch.nn.functional.normalize(states.float().sum(1)).cpu())
        return torch.cat(vectors).numpy()[order.argsort()]
