"""`embed-images` and `classify-images`, against transformers' own processors and models."""

import io
import json
import os
import struct
import zlib
from importlib.metadata import distribution

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from pyarrow import parquet

from pipeline.core.errors import BadRecord, CannotFinish, UsageError
from pipeline.jobs.images.decoding import decoded
from pipeline.jobs.images.jobs import ClassifyImages, EmbedImages
from pipeline.models.card import Framing
from pipeline.models.cpu.runtime import CompiledNetwork
from pipeline.models.framing import framed
from tests.jobs import tiny
from tests.jobs.tiny import BIT, CONVNEXT, IMAGE_MODELS, LAYERS, MEANS, MOBILE

SAMPLES = distribution("scikit-learn").locate_file("sklearn/datasets/images")
PHOTOS = [SAMPLES / "china.jpg", SAMPLES / "flower.jpg"]
PHOTO = Image.open(PHOTOS[1]).resize((96, 64))
GREY = PHOTO.convert("L")


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II5B", width, height, 8, 0, 0, 0, 0)
    whole = saved(GREY)
    return whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]


def reference(model, folder, images):
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    with torch.inference_mode():
        output = model(**inputs)
    return output.logits if "logits" in output else output.pooler_output.flatten(1)


def items_of(job, images):
    return [job.preprocess({"path": saved(image)}) for image in images]


def rows_of(job, images):
    return job.__built_in__.network([item["pixels"] for item in items_of(job, images)])


@pytest.mark.slow
def test_embed_images_gives_transformers_vectors_and_bad_files_fail_alone(project):
    whole = PHOTOS[0].read_bytes()
    files = {"a.jpg": whole, "b.jpg": PHOTOS[1].read_bytes(), "cut.jpg": whole[:9000]}
    for name, content in (files | {"bomb.png": png_claiming(10_000, 10_000)}).items():
        project.write(f"photos/{name}", content)
    project.records(({"path": name} for name in [*files, "bomb.png"]), "photos/list.jsonl")
    flags = "--job", "embed-images", "--key", "path", "--json"
    run = project.cli("run", "photos/list.jsonl", *flags, status=1)
    assert run.counts == {"stored": 2, "failed": 2} and "Warning" not in run.stderr
    assert "truncated" in run.stderr and "decompression bomb" in run.stderr

    stored = project.stored("embed-images")
    vectors = torch.tensor([each.pop("embedding").as_vector().data for each in stored])
    assert stored == [{"_id": name, "path": name} for name in ("a.jpg", "b.jpg")]
    model = transformers.AutoModel.from_pretrained(EmbedImages.model)
    expected = reference(model, EmbedImages.model, list(map(Image.open, PHOTOS)))
    assert ((vectors - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.01


@pytest.mark.slow
def test_classify_images_merges_transformers_labels_for_bytes(project):
    project.db.posts.insert_many({"_id": n, "mine": True} for n in range(2))
    rows = [{"id": n, "image": {"bytes": file.read_bytes()}} for n, file in enumerate(PHOTOS)]
    parquet.write_table(pa.Table.from_pylist(rows), project.folder / "in.parquet")
    flags = "--job classify-images --option image=image.bytes --key id --collection posts"
    project.cli("run", "in.parquet", *flags.split(), "--set", "job.merge=true")
    classify = transformers.pipeline("image-classification", ClassifyImages.model, device="cpu")
    assert project.stored("posts") == [
        {"_id": n, "mine": True, **best, "score": pytest.approx(best["score"], abs=0.005)}
        for n, [best] in enumerate(classify(list(map(str, PHOTOS)), top_k=1))
    ]


@pytest.mark.parametrize("kind", [EmbedImages, ClassifyImages])
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_each_network_gives_transformers_rows(tmp_path, caplog, name, kind):
    model = tiny.save_image_model(tmp_path, name, kind is ClassifyImages)
    job, images = tiny.loaded(kind, tmp_path), [PHOTO.rotate(30 * n) for n in range(9)]
    expected = reference(model, tmp_path, images).numpy()
    assert abs(rows_of(job, images) - expected).max() < 0.003 * expected.std()
    assert isinstance(job.__built_in__.network.choice.network, CompiledNetwork) == (
        name != "mobilevit"
    )
    assert "more slowly" not in caplog.text


def test_a_projection_is_kept(tmp_path):
    config = transformers.CLIPVisionConfig(**LAYERS, image_size=32, projection_dim=16)
    (model := transformers.CLIPVisionModelWithProjection(config).eval()).save_pretrained(tmp_path)
    processor = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    processor.save_pretrained(tmp_path)
    expected = model(**processor(PHOTO, return_tensors="pt")).image_embeds.detach().numpy()
    assert abs(rows_of(tiny.loaded(EmbedImages, tmp_path), [PHOTO]) - expected).max() < 0.01


def test_a_masked_autoencoder_sees_the_whole_image_every_time(tmp_path):
    config = transformers.ViTMAEConfig(**LAYERS, image_size=32, intermediate_size=32)
    transformers.ViTMAEModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessorPil(size=32).save_pretrained(tmp_path)
    rows = rows_of(tiny.loaded(EmbedImages, tmp_path), [PHOTO] * 3)
    whole = transformers.ViTMAEModel.from_pretrained(tmp_path, mask_ratio=0.0)
    inputs = transformers.ViTImageProcessorPil(size=32)(PHOTO, return_tensors="pt")
    assert abs(rows - whole(**inputs).last_hidden_state[:, 0].detach().numpy()).max() < 0.01


def test_a_model_that_keeps_each_images_shape_gives_its_features(tmp_path):
    sizes = LAYERS | {"intermediate_size": 32}
    config = transformers.Siglip2Config(text_config=sizes, vision_config=sizes)
    (model := transformers.Siglip2Model(config).eval()).save_pretrained(tmp_path)
    processor = transformers.Siglip2ImageProcessorPil(patch_size=8, max_num_patches=16)
    processor.save_pretrained(tmp_path)
    images = [PHOTO, PHOTO.resize((20, 90))]
    expected = model.get_image_features(**processor(images, return_tensors="pt")).pooler_output
    rows = rows_of(tiny.loaded(EmbedImages, tmp_path), images)
    assert abs(rows - expected.detach().numpy()).max() < 1e-4


def test_labels_can_go_under_one_field_with_every_score(tmp_path):
    model = tiny.save_image_model(tmp_path, "resnet", classifies=True)
    job = tiny.loaded(ClassifyImages, tmp_path, into="kind", scores=True)
    scores, order = reference(model, tmp_path, [PHOTO])[0].softmax(0).sort(descending=True)
    expected = [
        {"label": f"LABEL_{at}", "score": pytest.approx(score, abs=0.005)}
        for at, score in zip(order.tolist(), scores.tolist(), strict=True)
    ]
    assert job.infer(items_of(job, [PHOTO])) == [{"kind": {**expected[0], "scores": expected}}]


def test_a_model_of_images_and_text_embeds_the_image(tmp_path):
    sizes = LAYERS | {"intermediate_size": 32}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32})
    (model := transformers.CLIPModel(config).eval()).save_pretrained(tmp_path)
    (processor := transformers.CLIPImageProcessorPil(size=32, crop_size=32)).save_pretrained(
        tmp_path
    )
    job = tiny.loaded(EmbedImages, tmp_path)
    expected = model.get_image_features(**processor(PHOTO, return_tensors="pt")).pooler_output
    assert torch.allclose(job.infer(items_of(job, [PHOTO]))[0]["embedding"], expected, atol=0.01)


@pytest.mark.parametrize(
    ("settings", "is_usual"),
    [
        (BIT, True),
        (CONVNEXT, True),
        (CONVNEXT | {"size": {"shortest_edge": 384}, "resample": 2}, True),
        ({"feature_extractor_type": "CLIPFeatureExtractor", "size": 33, "crop_size": 33}, True),
        ({"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 24}}, True),
        (BIT | {"crop_size": 48}, False),
        ({"image_processor_type": "DeiTImageProcessor", "do_normalize": False}, True),
        (MOBILE, False),
    ],
)
def test_pixels_are_the_processors_whatever_the_shape(tmp_path, settings, is_usual):
    tiny.save_image_model(tmp_path, "resnet")
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings | MEANS))
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path, backend="pil")
    job = EmbedImages(model=str(tmp_path))
    framing = job.__built_in__.hub_model.card.framing
    assert bool(framing) == is_usual
    for size in (96, 64), (61, 333), (7, 5), (1, 1), (40, 40), (500, 9):
        pixels, expected = (
            job.__built_in__.image_inputs(image := PHOTO.resize(size)),
            processor(image),
        )
        if framing:
            levels = (expected.pixel_values[0].transpose(1, 2, 0) - framing.shift) / framing.scale
            assert pixels.dtype == np.uint8 and np.abs(pixels - levels).max() < 1.01
        else:
            assert np.array_equal(pixels["pixel_values"], expected.pixel_values)


def test_a_very_narrow_image_is_not_enlarged_whole():
    framing = Framing((35, 35), 40, Image.Resampling.BICUBIC, [], [])
    assert (framed(framing, Image.new("RGB", (1, 5_000_000), "white")) == 255).all()


HALF_CLEAR = Image.fromarray(np.tile(np.uint8([0] * 48 + [255] * 48), (64, 1)))
ON_WHITE = Image.composite(PHOTO, Image.new("RGB", PHOTO.size, "white"), HALF_CLEAR)
DEEP = np.asarray(GREY, np.uint16) * 257
KINDS = {
    "grey": (saved(GREY, "JPEG", quality=100), GREY),
    "cmyk": (saved(PHOTO.convert("CMYK"), "JPEG", quality=100), PHOTO),
    "palette": (saved(PHOTO.quantize(), "GIF"), PHOTO.quantize()),
    "one bit": (saved(HALF_CLEAR.convert("1")), HALF_CLEAR),
    "16-bit png": (saved(Image.fromarray(DEEP)), GREY),
    "16-bit pgm": (saved(Image.fromarray(DEEP), "PPM"), GREY),
    "16-bit tiff": (saved(Image.fromarray(DEEP.astype(">u2")), "TIFF"), GREY),
    "float": (saved(Image.fromarray(np.float32(DEEP / 65535)), "TIFF"), GREY),
    "alpha": (saved(Image.merge("RGBA", [*PHOTO.split(), HALF_CLEAR])), ON_WHITE),
    "grey alpha": (saved(Image.merge("LA", [GREY, HALF_CLEAR])), ON_WHITE.convert("L")),
    "clear colour": (saved(Image.new("P", (4, 4)), transparency=0), Image.new("L", (4, 4), 255)),
    "frames": (saved(PHOTO, "WEBP", lossless=True, append_images=[GREY], save_all=True), PHOTO),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_image_looks_as_it_does_in_a_viewer(kind):
    content, shown = KINDS[kind]
    assert np.abs(np.asarray(decoded(content), int) - np.asarray(shown.convert("RGB"))).mean() < 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_exif_rotation_is_applied(format):
    turns = {3: PHOTO.rotate(180), 6: PHOTO.rotate(90, expand=True), 2: ImageOps.mirror(PHOTO)}
    for orientation, stored in turns.items():
        (exif := Image.Exif())[0x0112] = orientation
        upright = decoded(saved(stored, format, exif=exif))
        assert np.abs(np.asarray(upright, int) - np.asarray(PHOTO)).mean() < 8


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (b"", "is empty"),
        (b"not a picture", "none of these formats"),
        (saved(PHOTO, "EPS"), "PostScript.* PNG"),
        *((saved(PHOTO, each)[:-600], "whole|damaged") for each in ("JPEG", "PNG", "GIF", "WEBP")),
        (png_claiming(10_000, 9_000), "decompression bomb"),
        (png_claiming(100_000, 100_000), "decompression bomb"),
        (saved(GREY.convert("F"), "TIFF"), "between 0 and 1"),
        *((name, "There is no file") for name in ("absent.jpg", "pipe", "")),
        *((value, "neither a file's name") for value in (None, 7, "https://example.org/a.jpg")),
        ({"bytes": b"", "path": "a.jpg"}, "image=path.bytes"),
    ],
    ids=lambda each: repr(each)[:20],
)
def test_what_is_no_image_is_explained(home, value, cause):
    os.mkfifo("pipe")
    with pytest.raises(BadRecord, match=cause):
        EmbedImages().preprocess({"path": value})


def test_bytes_are_stored_only_when_keep_names_them():
    record = {"id": 1, "photo": {"data": saved(PHOTO), "by": "me"}}
    usual, keeping = (EmbedImages(image="photo.data", keep=keep) for keep in (None, ["photo"]))
    assert usual.preprocess(record)["fields"] == {"id": 1, "photo": {"by": "me"}}
    assert keeping.preprocess(record)["fields"] == {"photo": record["photo"]}
    assert (usual.__built_in__.reads(), keeping.__built_in__.reads()) == (
        ["photo.data"],
        ["photo.data", "photo"],
    )
    with pytest.raises(BadRecord, match="--option image=FIELD"):
        ClassifyImages().preprocess(record)


def test_a_query_is_framed_as_a_record_is():
    job = EmbedImages()
    stored = job.preprocess({"path": str(PHOTOS[0])})["pixels"]
    assert np.array_equal(job.__built_in__.query_item(PHOTOS[0])["pixels"], stored)
    for query, cause in {"a cat": "image's file", __file__: "formats"}.items():
        with pytest.raises(UsageError, match=cause):
            job.__built_in__.query_item(query)


def test_a_subclass_has_a_name_of_its_own():
    assert type("Mine", (EmbedImages,), {}).name == ""


def test_the_wrong_kind_of_model_is_refused(tmp_path):
    tiny.save_image_model(tmp_path, "vit")
    with pytest.raises(CannotFinish, match="would be random"):
        tiny.loaded(ClassifyImages, tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(CannotFinish, match=r"has no preprocessor_config\.json"):
        EmbedImages(model=str(tmp_path)).__built_in__.prepare()


def test_fastest_keeps_the_vectors(tmp_path):
    model = tiny.save_image_model(tmp_path, "dinov2")
    job = tiny.loaded(EmbedImages, tmp_path, precision="fastest")
    assert job.__built_in__.advice().startswith("precision=fastest chose")
    rows = torch.from_numpy(rows_of(job, [PHOTO]))
    assert torch.cosine_similarity(rows, reference(model, tmp_path, [PHOTO])) > 0.999
