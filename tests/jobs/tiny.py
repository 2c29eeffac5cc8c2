"""Tiny models with random weights, and tokenizers that need no download."""

import json
import string

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

FAMILIES = ["bert", "roberta", "xlm-roberta", "mpnet", "distilbert"]
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
WORDS = ["tea", "kettle", "boils", "the", "water", "##ing", "##s"]

MEANS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
STAGES = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]}
BIT = {"image_processor_type": "BitImageProcessor", "size": {"shortest_edge": 40}, "crop_size": 35}
CONVNEXT = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32}
# It swaps red and blue, so only the library can prepare its images.
MOBILE = {"image_processor_type": "MobileViTImageProcessor", "size": 72, "crop_size": 64}
IMAGE_MODELS = {  # The model's type and sizes, and its processor.
    "vit": ("vit", LAYERS | {"image_size": 32, "intermediate_size": 64}, {"size": 32}),
    "dinov2": ("dinov2", LAYERS | {"image_size": 56}, BIT),
    "resnet": ("resnet", STAGES, CONVNEXT),
    "mobilevit": ("mobilevit", {"image_size": 64}, MOBILE),
    "convnext": ("convnext", STAGES | {"num_stages": 2}, CONVNEXT),
}


def wordpiece(letters=string.ascii_lowercase + string.digits, **normalizing):
    tokens = [*SPECIAL, *WORDS, *".,!?:", *letters, *(f"##{each}" for each in letters)]
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, max_input_chars_per_word=12))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizing)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


SETTINGS = {  # What a family needs beside the usual sizes. Windows are shorter than long texts.
    "distilbert": {"hidden_dim": 128},
    "modernbert": {"local_attention": 16, "cls_token_id": 2, "sep_token_id": 3},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 32},
    "gemma3_text": {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "sliding_window": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_bidirectional_attention": True,
    },
    "t5": {"d_ff": 128, "d_kv": 32},
    "convbert": {"embedding_size": 64},
}


def save_model(folder, family="bert", labels=0, kind=None, **settings):
    """Returns transformers' model. Its weights are large enough for every part to matter."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 128, "vocab_size": 128, "max_position_embeddings": 162}
    tokens = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    settings = sizes | tokens | SETTINGS.get(family, {}) | settings
    config = transformers.AutoConfig.for_model(family, **settings)
    config.num_labels = labels or 2
    kind = kind or ("AutoModelForSequenceClassification" if labels else "AutoModel")
    model = getattr(transformers, kind).from_config(config).eval()
    with torch.no_grad():
        for name, weights in model.named_parameters():
            weights += torch.randn_like(weights) * (1 if "relative" in name else 0.05)
    model.save_pretrained(folder)
    save_tokenizer(folder, wordpiece())
    return model


def save_embedder(folder, **settings):
    """It is prepared here, which spares a command the ten seconds of importing torch for that."""
    from pipeline.jobs.embed import Embed

    save_model(folder, **settings)
    loaded(Embed, folder)


def save_tokenizer(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "model_max_length": 160}
    padding = {"pad_token": "[PAD]"} if tokenizer.token_to_id("[PAD]") else {}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | padding))


def edit(file, **changes):
    """Changes a JSON file. None removes a key."""
    before = json.loads(file.read_text()) if file.exists() else {}
    kept = {name: value for name, value in before.items() if name not in changes}
    file.write_text(json.dumps(kept | {k: v for k, v in changes.items() if v is not None}))


def save_overflowing(folder, labels=0):
    """A Gemma 3 whose numbers outgrow float16 on texts with the word "kettle", and only those."""
    model = save_model(folder, "gemma3_text", labels)
    model.get_input_embeddings().weight.data[wordpiece().token_to_id("kettle")] = 30_000
    model.save_pretrained(folder)


def save_image_model(folder, name, classifies=False):
    import torch
    import transformers

    kind, sizes, processor = IMAGE_MODELS[name]
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    model = auto.from_config(transformers.AutoConfig.for_model(kind, num_labels=5, **sizes)).eval()
    for weights in model.state_dict().values():
        if weights.is_floating_point():
            weights += torch.randn_like(weights) * 0.1
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor | MEANS))
    return model


def texts(count, most_words=60):
    chance = np.random.default_rng(0)
    words = [*WORDS[:5], *string.ascii_lowercase, "[PAD]", "."]
    return [" ".join(chance.choice(words, chance.integers(most_words))) for _ in range(count)]


def loaded(kind, folder, device="cpu", **options):
    job = kind(model=str(folder), **options)
    job.load_model(device)
    return job


def vectors(job, some_texts):
    return job.__built_in__.network(tokens_of(job, some_texts))


def tokens_of(job, some_texts):
    return [item["tokens"] for item in job.preprocess_batch([{"text": x} for x in some_texts])]
