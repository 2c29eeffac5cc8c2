"""The commonest kind of embedding model: a known network, pooling, and perhaps normalising.

Such a model needs no sentence-transformers, whose import takes many seconds, and its pooling can
follow our own encoder. Any module or setting that is not listed here is left to that library.
"""

from pathlib import Path
from typing import Any, NamedTuple

from pipeline.models.hub import read_json

# The tests compare each of these with sentence-transformers.
MODEL_TYPES = [
    "bert",
    "roberta",
    "xlm-roberta",
    "mpnet",
    "distilbert",
    "modernbert",
    "qwen3",
    "gemma3_text",
]
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ANY = object()
# For each file, its known keys with the one value that each may have.
_MODEL_KEYS = {
    **dict.fromkeys(["__version__", "prompts", "default_prompt_name", "similarity_fn_name"], _ANY),
    "model_type": "SentenceTransformer",
}
_TRANSFORMER_KEYS = {
    "max_seq_length": _ANY,
    "do_lower_case": False,
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
_POOLING_KEYS = {
    **dict.fromkeys(["word_embedding_dimension", "embedding_dimension", "pooling_mode"], _ANY),
    **dict.fromkeys(_POOLING_FLAGS, _ANY),
    "include_prompt": True,
}
_NORMALIZE_KEYS = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")


class PlainSettings(NamedTuple):
    pooling: list[str]
    normalizes: bool = False
    most_tokens: int | None = None


def plain_settings(folder: Path) -> PlainSettings | None:
    config, modules = read_json(folder / "config.json"), read_json(folder / "modules.json")
    if config.get("model_type") not in MODEL_TYPES or (folder / "adapter_config.json").exists():
        return None
    if not modules:
        return _of_a_bare_network(folder, config)
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    is_usual = kinds in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
    if not is_usual or modules[0]["path"] or any(module.get("kwargs") for module in modules):
        return None
    transformer = read_json(folder / "sentence_bert_config.json")
    pooling, *normalize = (read_json(folder / each["path"] / "config.json") for each in modules[1:])
    named = pooling.get("pooling_mode")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if pooling.get(flag)]
    modes = [named] if isinstance(named, str) else named or flagged
    is_known = (
        transformer
        and _is_known(transformer, _TRANSFORMER_KEYS)
        and _is_known(read_json(folder / "config_sentence_transformers.json"), _MODEL_KEYS)
        and _is_known(pooling, _POOLING_KEYS)
        and all(_is_known(each, _NORMALIZE_KEYS) for each in normalize)
        and modes
        and set(modes) <= set(_POOLING_FLAGS.values())
    )
    most_tokens = transformer.get("max_seq_length")
    return PlainSettings(modes, bool(normalize), most_tokens) if is_known else None


def _of_a_bare_network(folder: Path, config: dict[str, Any]) -> PlainSettings | None:
    """sentence-transformers takes the mean, unless the model generates text or has a template."""
    generates = any(name.endswith("ForCausalLM") for name in config.get("architectures") or ())
    has_template = any(folder.glob("chat_template.*"))
    has_template |= "chat_template" in read_json(folder / "tokenizer_config.json")
    has_settings = (folder / "sentence_bert_config.json").exists()
    return None if generates or has_template or has_settings else PlainSettings(["mean"])


def _is_known(settings: dict[str, Any], known: dict[str, Any]) -> bool:
    return all(key in known and known[key] in (_ANY, value) for key, value in settings.items())
