"""`embed` against sentence-transformers, on tiny models that differ in one setting each."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from pipeline.core.errors import CannotFinish
from pipeline.jobs.embed import Embed
from pipeline.models import plain
from pipeline.models.cpu.runtime import CompiledNetwork
from tests.jobs import test_options, tiny

TEXTS = [*tiny.texts(12), "", " The KETTLE boils ", "tea water " * 300]
TEMPLATE = "{% for each in messages %}the {{ each.role }} {{ each.content }} boils{% endfor %}"


def save(folder, *later, family="bert", pooling="mean", **settings):
    tiny.save_model(folder / "bare", family)
    pooled = [modules.Pooling(64, pooling_mode=pooling)] if pooling else []
    whole = [modules.Transformer(str(folder / "bare")), *pooled, *later]
    SentenceTransformer(modules=whole, device="cpu", **settings).save(
        str(folder), create_model_card=False
    )
    shutil.rmtree(folder / "bare")


def with_setting(file, **changes):
    def make(folder):
        save(folder)
        tiny.edit(folder / file, **changes)

    return make


def with_a_template(folder):
    tiny.save_model(folder, "qwen3")
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def in_a_subfolder(folder):
    save(folder, prompts={"own": "the water "}, default_prompt_name="own")
    (inner := folder / "0_Transformer").mkdir()
    for pattern in "config.json", "model.safetensors", "tokenizer*", "sentence_bert_config.json":
        for file in folder.glob(pattern):
            file.rename(inner / file.name)
    first, *rest = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([first | {"path": inner.name}, *rest]))


def on_tokens(folder):
    dense = modules.Dense(64, 64, module_input_name="token_embeddings")
    save(folder, dense, modules.Pooling(64), pooling=None)


def without_the_prompt(folder):
    pooling = modules.Pooling(64, include_prompt=False)
    save(folder, pooling, pooling=None, prompts={"own": "the water "}, default_prompt_name="own")


def static(folder):
    torch.manual_seed(0)
    table = modules.StaticEmbedding(tiny.wordpiece(), embedding_dim=32)
    SentenceTransformer(modules=[table], device="cpu").save(str(folder), create_model_card=False)


def routed(folder):
    def route():
        return [modules.StaticEmbedding(tiny.wordpiece(), embedding_dim=32)]

    router = modules.Router.for_query_document(route(), route())
    SentenceTransformer(modules=[router], device="cpu").save(str(folder), create_model_card=False)


def case_sensitive_but_lowered(folder):
    with_setting("sentence_bert_config.json", do_lower_case=True)(folder)
    tiny.wordpiece(lowercase=False).save(str(folder / "tokenizer.json"))


def of_images_and_text(folder):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 128, "max_position_embeddings": 160, "eos_token_id": 3}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes)
    transformers.CLIPModel(config).save_pretrained(folder)
    tiny.save_tokenizer(folder, tiny.wordpiece())
    transformers.CLIPImageProcessorPil().save_pretrained(folder)


def in_shards(folder):
    model = tiny.save_model(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="100KB")


POOLER = {"text": {"method": "forward", "method_output_name": "pooler_output"}}


def by_the_pooler(folder):
    save(folder, pooling=None)
    settings = {"modality_config": POOLER, "module_output_name": "sentence_embedding"}
    tiny.edit(folder / "sentence_bert_config.json", **settings)


FAMILIES = [*plain.MODEL_TYPES, "deberta-v2", "t5", "convbert"]
ON_THE_RUNTIME = {
    **{name: lambda folder, name=name: save(folder, family=name) for name in FAMILIES},
    **{
        mode: lambda folder, mode=mode: save(folder, modules.Normalize(), pooling=mode)
        for mode in ("cls", "max", "lasttoken", "weightedmean", "mean_sqrt_len_tokens")
    },
    "bare": tiny.save_model,
    "shards": in_shards,
    "generates": lambda folder: tiny.save_model(folder, "qwen3", kind="AutoModelForCausalLM"),
    "truncate_dim": lambda folder: save(folder, truncate_dim=16),
    "residual": lambda folder: save(folder, modules.Dense(64, 16, use_residual=True)),
    "dense on tokens": on_tokens,
    "pooler": by_the_pooler,
    "subfolder": in_a_subfolder,
    "lower case": case_sensitive_but_lowered,
    "max_seq_length": with_setting("sentence_bert_config.json", max_seq_length=20),
    "tokenizer_args": with_setting(
        "sentence_bert_config.json", tokenizer_args={"model_max_length": 20}
    ),
    "left padding": with_setting("tokenizer_config.json", padding_side="left"),
    "left truncation": with_setting("tokenizer_config.json", truncation_side="left"),
    "static": static,
    "images and text": of_images_and_text,
}
ON_THE_REFERENCE = {
    "chat template": with_a_template,
    "processing_kwargs": with_setting(
        "sentence_bert_config.json", processing_kwargs={"text": {"max_length": 20}}
    ),
    "prompt left out": without_the_prompt,
    "router": routed,
}


@pytest.mark.parametrize("name", [*ON_THE_RUNTIME, *ON_THE_REFERENCE])
def test_vectors_and_queries_are_the_librarys(tmp_path, caplog, name):
    (ON_THE_RUNTIME | ON_THE_REFERENCE)[name](tmp_path)
    library, job = SentenceTransformer(str(tmp_path), device="cpu"), tiny.loaded(Embed, tmp_path)
    assert np.abs(tiny.vectors(job, TEXTS) - library.encode(TEXTS, batch_size=1)).max() < 2e-5
    prompt = library.prompts.get(library.default_prompt_name)
    query = job.__built_in__.network([job.__built_in__.query_item(TEXTS[1])["tokens"]])
    assert np.abs(query - library.encode_query(TEXTS[1], prompt=prompt)).max() < 2e-5
    assert isinstance(job.__built_in__.network.choice.network, CompiledNetwork) == (
        name in ON_THE_RUNTIME
    )
    assert "more slowly" not in caplog.text


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"]
)
@pytest.mark.slow
def test_real_models_give_the_librarys_vectors(name):
    texts = ["Größe, café, 東京 and 🙂", "", "Far longer than the model can read. " * 99]
    job = tiny.loaded(Embed, name)
    expected = SentenceTransformer(str(job.__built_in__.hub_model.folder), device="cpu").encode(
        texts
    )
    assert np.abs(tiny.vectors(job, texts) - expected).max() < 1e-5


def test_a_roberta_with_no_limit_in_its_tokenizer_is_cut_to_what_it_reads(tmp_path):
    tiny.save_model(tmp_path, "roberta")
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    tiny.edit(tmp_path / "tokenizer_config.json", model_max_length=None)
    assert np.abs(tiny.vectors(tiny.loaded(Embed, tmp_path), TEXTS) - expected).max() < 2e-5


def test_a_models_own_prompts(tmp_path):
    prompts = {"query": "water ", "document": "tea ", "own": "the "}
    save(tmp_path, prompts=prompts, default_prompt_name="own")
    bare = Embed(model=str(tmp_path), prefix="")

    def seen(**options):
        job = Embed(model=str(tmp_path), **options)
        return [
            job.preprocess({"text": "boils"})["tokens"],
            job.__built_in__.query_item("boils")["tokens"],
        ]

    assert seen() == tiny.tokens_of(bare, ["the boils", "water boils"])
    assert seen(prefix="a ", query_prefix="") == tiny.tokens_of(bare, ["a boils", "boils"])
    assert (
        "--option 'prefix=tea ' may improve" in tiny.loaded(Embed, tmp_path).__built_in__.advice()
    )
    assert (
        "prompt for documents"
        not in tiny.loaded(Embed, tmp_path, prefix="tea ").__built_in__.advice()
    )
    salts = [test_options.load(model=str(tmp_path), **each)[1] for each in ({}, {"prefix": ""})]
    assert salts[0] != salts[1]


def test_passages_leave_room_for_a_chat_template(tmp_path):
    with_a_template(tmp_path)
    library = SentenceTransformer(str(tmp_path), device="cpu")
    items = Embed(model=str(tmp_path), passage_tokens=20).preprocess({"text": "tea " * 50})
    sizes = [library.preprocess([x["fields"]["text"]])["input_ids"].shape[1] for x in items]
    assert len(sizes) > 2 and 15 < max(sizes) <= 20


def with_a_module(kind):
    def make(folder):
        save(folder)
        first, second = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([first, second | {"type": kind}]))

    return make


def lacking_a_layer(family):
    def make(folder):
        save(folder, family=family)
        tiny.edit(folder / "config.json", num_hidden_layers=3)

    return make


OWN_CODE = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
REFUSED = {
    "custom_st.Pooling": with_a_module("custom_st.Pooling"),
    "pylate.models.Dense.Dense": with_a_module("pylate.models.Dense.Dense"),
    "no Pooling module": lambda folder: save(folder, pooling=None),
    "it is a SparseEncoder": with_setting(
        "config_sentence_transformers.json", model_type="SparseEncoder"
    ),
    "code from its own repository": with_setting("config.json", model_type="x", auto_map=OWN_CODE),
    "vectors would be random": lacking_a_layer("bert"),
    "lacks weights": lacking_a_layer("electra"),
}


@pytest.mark.parametrize("said", REFUSED)
def test_a_model_of_another_kind_is_refused_by_name(tmp_path, capsys, said):
    REFUSED[said](tmp_path)
    with pytest.raises(CannotFinish, match=said) as refusal:
        Embed(model=str(tmp_path)).__built_in__.prepare()
    assert str(tmp_path) in str(refusal.value)
    assert "trust_remote_code" not in str(refusal.value) and "[y/N]" not in capsys.readouterr().out


def test_code_beside_a_known_model_is_not_run_and_that_is_said(tmp_path, caplog):
    with_setting("config.json", auto_map=OWN_CODE)(tmp_path)
    tiny.loaded(Embed, tmp_path)
    assert "comes with code of its own, which is not run" in caplog.text
