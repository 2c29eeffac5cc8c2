"""Images through transformers' model into MongoDB, fed by a DataLoader or by SPDL.

Both do what an expert would: bytes leave the loader, the device normalises them, convolutions have
their colours last, and writes overlap the model. SPDL's own decoder resizes otherwise than the
model's processor, so its threads call Pillow, which releases the GIL.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from bson.binary import Binary, BinaryVectorDtype
from PIL import Image, ImageOps
from pymongo import MongoClient, ReplaceOne

run = SimpleNamespace(**json.loads(sys.argv[1]))
CORES = len(os.sched_getaffinity(0))
DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
EMBEDS = run.job == "embed-images"

torch.set_num_threads(max(1, CORES // run.lanes))
kind = transformers.AutoModel if EMBEDS else transformers.AutoModelForImageClassification
model = kind.from_pretrained(run.model, dtype=DTYPE).to(DEVICE, memory_format=torch.channels_last)
MEAN, SPREAD = 255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], device=DEVICE)
results = MongoClient(run.uri, w=1, journal=True, connect=False)[run.database][run.job]


def pixels_of(path):
    """As the processors of both default models do."""
    with Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        width, height = (int(256 * side / min(image.size)) for side in image.size)
        resized = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    left, top = (width - 224) // 2, (height - 224) // 2
    return np.asarray(resized.crop((left, top, left + 224, top + 224)))


def load(paths):
    return paths, torch.from_numpy(np.stack([pixels_of(path) for path in paths]))


@torch.inference_mode()
def infer(batch):
    paths, pixels = batch
    pixels = (pixels.to(DEVICE, non_blocking=True) - MEAN) / SPREAD
    output = model(pixels.to(DTYPE).permute(0, 3, 1, 2))
    if EMBEDS:
        vectors = output.pooler_output.float().cpu().numpy()
        rows = [{"embedding": Binary.from_vector(v, BinaryVectorDtype.FLOAT32)} for v in vectors]
    else:
        scores, labels = (each.tolist() for each in output.logits.float().softmax(1).max(1))
        names = map(model.config.id2label.get, labels)
        rows = [{"label": name, "score": score} for name, score in zip(names, scores, strict=True)]
    return [
        ReplaceOne({"_id": path}, {"path": path, **row}, upsert=True)
        for path, row in zip(paths, rows, strict=True)
    ]


def write(replacements):
    results.bulk_write(replacements, ordered=False)


def with_dataloader(paths):
    loader = torch.utils.data.DataLoader(
        paths, run.batch, num_workers=run.loaders, collate_fn=load, pin_memory=DEVICE == "cuda"
    )
    with ThreadPoolExecutor(run.lanes) as lanes, ThreadPoolExecutor(2) as writers:
        running, written = [], []
        for batch in loader:
            running.append(lanes.submit(infer, batch))
            if len(running) > run.lanes:
                written.append(writers.submit(write, running.pop(0).result()))
        written += [writers.submit(write, each.result()) for each in running]
        for each in written:
            each.result()


def with_spdl(paths):
    from spdl.pipeline import PipelineBuilder

    pipeline = (
        PipelineBuilder()
        .add_source(paths)
        .aggregate(run.batch)
        .pipe(load, concurrency=run.loaders)
        .pipe(infer, concurrency=run.lanes)
        .pipe(write, concurrency=2)
        .add_sink()
        .build(num_threads=run.loaders + run.lanes + 2, max_failures=0)
    )
    with pipeline.auto_stop():
        for _ in pipeline:
            pass


if __name__ == "__main__":
    with open(run.input, encoding="utf-8") as lines:
        listed = [json.loads(line)["path"] for line in lines]
    {"dataloader": with_dataloader, "spdl": with_spdl}[run.contender](listed)
