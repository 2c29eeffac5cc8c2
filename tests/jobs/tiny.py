"""Tiny models with random weights, and tokenizers that need no download."""

import string

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

FAMILIES = ["bert", "roberta", "xlm-roberta", "mpnet", "distilbert"]
SPECIAL = ["[UNK]", "[PAD]", "[CLS]", "[SEP]"]
WORDS = ["tea", "kettle", "boils", "the", "water", "##ing", "##s"]


def wordpiece(letters=string.ascii_lowercase + string.digits, **normalizing):
    tokens = [*SPECIAL, *WORDS, *".,!?:", *letters, *(f"##{each}" for each in letters)]
    vocabulary = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, max_input_chars_per_word=12))
    tokenizer.normalizer = normalizers.BertNormalizer(**normalizing)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def save_model(folder, family="bert", labels=0, **settings):
    """Returns transformers' model. Its weights are large enough for every part to matter."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["hidden_dim" if family == "distilbert" else "intermediate_size"] = 128
    config = transformers.AutoConfig.for_model(
        family, vocab_size=128, max_position_embeddings=162, pad_token_id=1, **sizes | settings
    )
    config.num_labels = labels or 2
    kind = transformers.AutoModelForSequenceClassification if labels else transformers.AutoModel
    model = kind.from_config(config).eval()
    with torch.no_grad():
        for name, weights in model.named_parameters():
            weights += torch.randn_like(weights) * (1 if "relative" in name else 0.05)
    model.save_pretrained(folder)
    wordpiece().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 160}')
    return model


def texts(count, most_words=60):
    chance = np.random.default_rng(0)
    words = [*WORDS[:5], *string.ascii_lowercase, "[PAD]", "."]
    return [" ".join(chance.choice(words, chance.integers(most_words))) for _ in range(count)]


def loaded(kind, folder, device="cpu", **options):
    job = kind(model=str(folder), **options)
    job.load_model(device)
    return job


def tokens_of(job, some_texts):
    return [item["tokens"] for item in job.preprocess_batch([{"text": x} for x in some_texts])]
