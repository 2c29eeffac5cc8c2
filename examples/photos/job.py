"""Decodes and resizes each record's image in the pool, and classifies it on the device."""

import numpy as np
from PIL import Image, ImageOps

from pipeline import Job


class Photos(Job):
    key = "id"
    thread_safe = True

    def preprocess(self, record):
        with Image.open(self.path(record["image"])) as image:
            square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224))
        # As bytes, a quarter of the size of floats on their way to the device.
        return {"caption": record["caption"], "pixels": np.asarray(square)}

    def load_model(self, device):
        from transformers import AutoModelForImageClassification

        return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").to(device)

    def infer(self, items):
        import torch

        pixels = torch.from_numpy(np.stack([item["pixels"] for item in items]))
        pixels = pixels.to(self.model.device) / 255
        mean, spread = pixels.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
        logits = self.model(((pixels - mean) / spread).permute(0, 3, 1, 2)).logits
        scores, labels = logits.softmax(dim=1).max(dim=1)
        return [
            {"caption": item["caption"], "label": self.model.config.id2label[label], "score": score}
            for item, label, score in zip(items, labels.tolist(), scores, strict=True)
        ]
