"""Models of known shapes for a host that cannot download them: weights do not affect speed."""

import json

from benchmarks.workloads import MODEL_MAX_TOKENS

SHAPES = {
    "MiniLM": {
        "model_type": "bert",
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
    },
    "ModernBERT-base": {"model_type": "modernbert"},
    "Qwen3-Embedding-0.6B": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
}


def save_untrained(folder, texts, tokenizer_folder=None, shape="MiniLM"):
    """Without MiniLM's tokenizer, it makes one from the texts, which gives them fewer tokens."""
    import torch
    from transformers import AutoConfig, AutoModel, BertTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape])
    AutoModel.from_config(config).save_pretrained(folder)
    if tokenizer_folder:
        tokenizer = BertTokenizer.from_pretrained(tokenizer_folder)
    else:
        tokenizer = BertTokenizer().train_new_from_iterator(texts, config.vocab_size)
    tokenizer.save_pretrained(folder)
    if shape != "MiniLM":
        settings = {"tokenizer_class": "TokenizersBackend", "pad_token": tokenizer.pad_token}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2"}.items()
    ]
    mean = {"pooling_mode_mean_tokens": True}
    for name, content in {
        "modules.json": modules,
        "sentence_bert_config.json": {"max_seq_length": MODEL_MAX_TOKENS},
        "1_Pooling/config.json": {"word_embedding_dimension": config.hidden_size, **mean},
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
