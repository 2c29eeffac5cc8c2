"""A model of MiniLM's shape for a host that cannot download it: weights do not affect speed."""

import json

from benchmarks.workloads import MODEL_MAX_TOKENS

SIZES = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}


def save_untrained(folder, texts, tokenizer_folder=None):
    """Without MiniLM's tokenizer, it makes one from the texts, which gives them fewer tokens."""
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    config = BertConfig(num_attention_heads=12, **SIZES)
    BertModel(config).save_pretrained(folder)
    if tokenizer_folder:
        tokenizer = BertTokenizer.from_pretrained(tokenizer_folder)
    else:
        tokenizer = BertTokenizer().train_new_from_iterator(texts, config.vocab_size)
    tokenizer.save_pretrained(folder)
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
