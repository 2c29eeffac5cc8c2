"""The manual's how-to, against a simulated server and against llama.cpp's."""

import contextlib
import json
import os
import re
import shutil
import socket
import sys
import urllib.request
from pathlib import Path

import pytest

from tests.support.project import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEAMS = "billing", "delivery", "repairs"


def follow_the_how_to(project, url):
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    text = (ROOT / "docs/prompts.md").read_text().replace("http://localhost:8080/v1", url)
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S):
        project.python(code) if language == "python" else project.spawn("sh", "-ec", code).finish()
    tickets = project.stored("tickets")
    assert len(tickets) == 2
    assert all(each["triage"]["team"] in TEAMS and each["reply"]["greeting"] for each in tickets)


def test_the_how_to_works(project, server):
    answers = '{"team": "repairs"}', '{"greeting": "Hello"}'
    server.answer = lambda text: answers[0] if text.startswith("Which") else answers[1]
    follow_the_how_to(project, server.url)


def save_for_llama(file):
    import gguf
    from huggingface_hub import snapshot_download
    from safetensors.torch import load_file

    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    names = "config", "tokenizer", "tokenizer_config"
    config, tokenizer, chat = (json.loads((folder / f"{x}.json").read_bytes()) for x in names)
    heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q"])
    writer.add_head_count_kv(heads["k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    special = {each["content"] for each in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_token_types([kinds[token in special] for token in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_chat_template(chat["chat_template"])
    renamed = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in load_file(folder / "model.safetensors").items():
        if found := re.search(r"\.([qk])_proj", name):  # llama.cpp pairs rotary halves otherwise.
            halves = weights.reshape(heads[found[1]], 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        array = (weights.half() if weights.ndim > 1 else weights.float()).numpy()
        writer.add_tensor(renamed.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.skipif(not shutil.which("llama-server"), reason="It needs llama.cpp's llama-server.")
def test_llama_cpp(project):
    save_for_llama(file := project.folder / "smol.gguf")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    flags = "--host", "127.0.0.1", "--port", port, "-c", "1024", "-np", "2", "-t", "1", "--offline"
    llama = project.spawn("llama-server", "-m", file, "--api-key", "right", *flags)

    def is_up():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200

    llama.wait_until(is_up)
    url = f"http://127.0.0.1:{port}/v1"
    texts = (
        "What is the capital of France? Answer in one word.",
        "Tell a long story.",
        "tea " * 2000,
    )
    project.records({"_id": n, "text": text} for n, text in enumerate(texts))
    options = f"url={url}", "prompt={text}", "max_tokens=16"
    job = "--job", "prompt", *(f"--option={each}" for each in options)
    project.environment["OPENAI_API_KEY"] = "wrong"
    assert "Check OPENAI_API_KEY" in project.run(*job, status=3).stderr
    project.environment["OPENAI_API_KEY"] = "right"
    run = project.run(*job, status=1)
    errors = {each["key"]: each["error"] for each in project.failures()}
    assert "cut off" in errors[1] and "too long" in errors[2] and run.json["tokens"]["output"] > 16
    assert "Paris" in project.stored("prompt")[0]["answer"]
    follow_the_how_to(project, url)
    file.unlink()
