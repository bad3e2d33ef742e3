"""A checkpoint loads as the user's own model, or is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from attacks.lamp.language_model import LanguageModel
from fedsim import InputError
from fedsim.config.loading import load_config
from fedsim.models.building import build_model
from fedsim.models.hub import load_tokenizer
from fedsim.planning.launch import Launch
from fedsim.planning.run import plan_run
from tests.fedsim.models.untrained import small_config, untrained
from tests.grid import DEFAULTS
from tests.helpers import TINY

QUERY = "bert.encoder.layer.0.attention.self.query"


@pytest.fixture(scope="module")
def original():
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(small_config("bert", vocab_size=100))
    for tensor in model.parameters():
        torch.nn.init.normal_(tensor)
    return model


def save(folder, model, rename=lambda name: name, extra=(), **config):
    model.save_pretrained(folder)
    tensors = {rename(name): tensor for name, tensor in model.state_dict().items() if rename(name)}
    save_file({**tensors, **dict(extra)}, folder / "model.safetensors", {"format": "pt"})
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**stored, **config}))
    return str(folder)


def build(name, **options):
    return build_model(name, "classification", ["a", "b"], 0, **options)


@pytest.mark.parametrize(
    "prefix", ["", "net.", "base_model.model.", "_module._orig_mod.", "model._orig_mod.", "_orig_mod.module."]
)
def test_wrapped_and_old_names_load_every_tensor(tmp_path, original, prefix):
    def rename(name):
        return prefix + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    extra = {f"{prefix}bert.embeddings.position_ids": torch.arange(512)[None]}
    loaded = build(save(tmp_path, original, rename, extra))
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_wrapped_bare_encoder_loads_every_tensor(tmp_path, original):
    loaded = build(save(tmp_path, original.bert, "module.{}".format))
    torch.testing.assert_close(loaded.bert.state_dict(), original.bert.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"rename": "{}s".format}, r"lack bert.embeddings.word_embeddings.weight.* hold bert.*biass"),
        ({"rename": lambda name: name != f"{QUERY}.bias" and name}, f"lack {QUERY}.bias"),
        ({"rename": lambda name: name.replace("classifier", "head")}, "lack classifier.weight.*head: new"),
        ({"rename": lambda name: "pooler" not in name and name}, "lack bert.pooler.dense.weight"),
        ({"vocab_size": 102}, r"word_embeddings.weight has the shape \(100, 32\).*\(102, 32\) by config"),
        ({"type_vocab_size": 1}, "token_type_embeddings.weight has the shape"),
        ({"num_hidden_layers": 3}, "lack bert.encoder.layer.2"),
        ({"extra": {f"{QUERY}.lora_A": torch.ones(2, 32)}}, "holds .*lora_A"),
        ({"extra": {f"{QUERY}.gate": torch.ones(32)}}, "holds .*gate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_weights_that_would_load_in_part_are_refused(tmp_path, original, damage, message):
    with pytest.raises(InputError, match=message):
        build(save(tmp_path, original, **damage))


def test_a_new_head_needs_none_in_the_file(tmp_path, original):
    loaded = build(save(tmp_path, original, lambda name: "classifier" not in name and name), new_head=True)
    torch.testing.assert_close(loaded.bert.state_dict(), original.bert.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_damaged_file_is_named(tmp_path, original, file):
    name = save(tmp_path, original)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-50])
    with pytest.raises(InputError, match=f"{file} is (damaged|missing, truncated)"):
        build(name)


def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(tmp_path, original):
    load_tokenizer(TINY).save_pretrained(tmp_path)
    config = {**DEFAULTS, "model": save(tmp_path, original), "task": "classification", "head": "new"}
    with pytest.raises(InputError, match="30,522 tokens, and the model's vocab_size is 100"):
        plan_run(load_config(config), Launch())


def test_a_language_model_without_its_head_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"lack cls\.predictions"):
        LanguageModel(untrained(tmp_path, "bert"), torch.device("cpu"), 8)


def test_a_kept_tokenizer_follows_its_files_and_not_another_callers_settings(tmp_path):
    first = transformers.AutoTokenizer.from_pretrained(TINY)
    first.save_pretrained(tmp_path)
    load_tokenizer(str(tmp_path)).model_max_length = 5
    assert load_tokenizer(str(tmp_path)).model_max_length == first.model_max_length
    first.add_tokens(["quillwether"])
    first.save_pretrained(tmp_path)
    assert len(load_tokenizer(str(tmp_path))) == len(first)
