"""Embeds texts with a pretrained Keras model on TensorFlow."""

from pipeline import Job


class KerasMiniLM(Job):
    key = "id"

    def load_model(self, device):
        import keras_hub

        # TensorFlow sees only this consumer's GPU, so `device` need not be passed on.
        return keras_hub.models.TextEmbedder.from_preset(
            "hf://sentence-transformers/all-MiniLM-L6-v2"
        )

    def infer(self, items):
        vectors = self.model(self.model.preprocessor([item["text"] for item in items]))
        return [{**item, "embedding": vector} for item, vector in zip(items, vectors, strict=True)]
