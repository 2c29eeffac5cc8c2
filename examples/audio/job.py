"""Transcribes each recording of a folder with Whisper, in pieces of 30 seconds."""

import soundfile
from scipy.signal import resample_poly

from pipeline import Job

MODEL, RATE, SECONDS = "openai/whisper-tiny", 16_000, 30


class Transcribe(Job):
    collection = "transcripts"

    def preprocess(self, record):
        with soundfile.SoundFile(self.path(record["path"])) as sound:
            blocks = sound.blocks(SECONDS * sound.samplerate, dtype="float32", always_2d=True)
            for number, block in enumerate(blocks):
                samples = resample_poly(block.mean(axis=1), RATE, sound.samplerate)
                yield {"path": record["path"], "second": SECONDS * number, "samples": samples}

    def load_model(self, device):
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self.processor = WhisperProcessor.from_pretrained(MODEL)
        return WhisperForConditionalGeneration.from_pretrained(MODEL).to(device)

    def infer(self, items):
        samples = [item.pop("samples") for item in items]
        features = self.processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = self.model.generate(features.to(self.model.device))
        texts = self.processor.batch_decode(tokens, skip_special_tokens=True)
        return [item | {"text": text.strip()} for item, text in zip(items, texts, strict=True)]
