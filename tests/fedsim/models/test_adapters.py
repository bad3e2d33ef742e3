"""An adapter gives peft's own logits, or is refused with its options."""

import json
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fedsim import InputError, Training
from fedsim.attack.local_run import LocalRun
from fedsim.config.loading import load_config
from fedsim.foreign.declared import Declared
from fedsim.foreign.recorder import Recorder
from fedsim.models.hub import load_tokenizer
from fedsim.planning.adapter import check_adapter
from fedsim.planning.model import build_checked, plan_model, read_checkpoint
from tests.fedsim.models.untrained import untrained
from tests.helpers import RECORDS, TINY, attack, observe

IDS = torch.tensor([[101, 2000, 3000, 4000, 102]])
CLASSIFIER = transformers.AutoModelForSequenceClassification
EMBEDDINGS = {"target_modules": ["word_embeddings", "position_embeddings", "query"]}
LOADED = {
    "defaults": {},
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "dora": {"use_dora": True},
    "all biases": {"bias": "all"},
    "its own biases": {"bias": "lora_only", "lora_bias": True},
    "embeddings": EMBEDDINGS,
    "patterns": {"use_rslora": True, "rank_pattern": {"query": 2}, "alpha_pattern": {"value": 3}},
    "whole modules": {"modules_to_save": ["pooler", "LayerNorm"]},
    "all linear": {"target_modules": "all-linear"},
    "some tokens": {"trainable_token_indices": [2000, 3000]},
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("base"), "bert")


def trained_adapter(folder, base, kind=CLASSIFIER, task_type="SEQ_CLS", **options):
    transformers.set_seed(1)
    model = peft.get_peft_model(kind.from_pretrained(base), peft.LoraConfig(task_type=task_type, **options))
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.05 * torch.randn_like(tensor)
    model.save_pretrained(folder / "adapter")
    return model.eval()


def load(folder):
    config = load_config({"model": str(folder / "adapter"), "task": "classification"})
    plan = plan_model(config, read_checkpoint(config.model), ("legal", "medical"))
    model = build_checked(plan, 24)
    return plan, model.eval(), check_adapter(plan, model)


def captured(folder, plan):
    local_run = LocalRun(folder / "run", plan)
    local_run.capture("a", RECORDS[:1], Training(batch_size=1, dropout=0))
    return local_run.folder


@pytest.mark.parametrize("options", LOADED.values(), ids=LOADED)
def test_clients_attacks_and_audits_have_pefts_model(tmp_path, base, options):
    theirs = trained_adapter(tmp_path, base, **options)
    plan, model, warnings = load(tmp_path)
    observation = observe(captured(tmp_path, plan))
    assert warnings == []
    for ours in (model, observation.model()):
        torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits)
    recorder = Recorder(theirs, load_tokenizer(TINY), Declared(batch_size=1, optimizer="sgd", lr=1, steps=1))
    assert recorder.plan.adapter == plan.adapter
    named = recorder.naming.named(peft.get_peft_model_state_dict(theirs, save_embedding_layers=False))
    torch.testing.assert_close(named, {name: model.state_dict()[name] for name in named})
    assert set(observation.reply()) == {name for name in recorder.naming.trained if "original_m" not in name}


NEW_TOKENS = {
    "frozen": ({}, {}),
    "trained whole": ({"modules_to_save": ["word_embeddings"]}, {}),
    "adapted": (EMBEDDINGS, {}),
    "trained alone": ({"trainable_token_indices": [30522, 30523]}, {}),
    "and not saved": ({"trainable_token_indices": [30522, 30523]}, {"save_embedding_layers": False}),
}


@pytest.mark.parametrize(("options", "saving"), NEW_TOKENS.values(), ids=NEW_TOKENS)
def test_an_adapter_with_added_tokens_has_pefts_logits_on_them(tmp_path, base, options, saving):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["zzyzx", "quillwether"])

    def grown(name):
        model = CLASSIFIER.from_pretrained(name)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        return model

    theirs = trained_adapter(tmp_path, base, SimpleNamespace(from_pretrained=grown), **options)
    theirs.save_pretrained(tmp_path / "adapter", **saving)
    with pytest.raises(InputError, match="more tokens than"):
        load(tmp_path)
    tokenizer.save_pretrained(tmp_path / "adapter")
    plan, model, _ = load(tmp_path)
    ids = plan.tokenizer()("in zzyzx quillwether", return_tensors="pt").input_ids
    assert ids.tolist() == [[101, 1999, 30522, 30523, 102]]
    for ours in (model, observe(captured(tmp_path, plan)).model()):
        torch.testing.assert_close(ours(ids).logits, theirs(ids).logits)


def test_the_head_of_roberta_is_not_adapted_with_the_layers_of_its_name(tmp_path):
    theirs = trained_adapter(tmp_path, untrained(tmp_path, "roberta"), target_modules=["dense"])
    torch.testing.assert_close(load(tmp_path)[1](IDS).logits, theirs(IDS).logits)


def test_an_adapter_on_the_embeddings_gives_away_the_tokens(tmp_path):
    trained_adapter(tmp_path, TINY, **EMBEDDINGS)
    folder = captured(tmp_path, load(tmp_path)[0])
    row = attack(folder, "token_set")
    assert (row["token_recovery"], row["token_precision"]) == (100, 100)
    assert attack(folder, "untangle")["texts"] == [RECORDS[0].text]


@pytest.mark.parametrize("kind", [CLASSIFIER, transformers.AutoModel])
def test_an_adapter_without_a_head_is_warned_of(tmp_path, base, kind):
    theirs = trained_adapter(tmp_path, base, kind, task_type=None).get_base_model()
    _, model, (warning,) = load(tmp_path)
    assert "holds no head, so a new, random one" in warning
    torch.testing.assert_close(model.bert(IDS)[0], theirs.base_model(IDS)[0])
    assert model.classifier.weight.requires_grad


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"init_lora_weights": "pissa_niter_1"}, "different logits.*init_lora_weights=pissa_niter_1"),
        ({"init_lora_weights": "corda"}, "peft cannot load.*init_lora_weights=corda"),
        ({"r": 4}, "size mismatch.*r=4"),
        ({"use_dora": True}, "lora_magnitude_vector.*use_dora=True"),
        ({"target_modules": ["query"]}, "no place for .*value.lora_A"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "megatron_config"),
        ({"use_later_idea": True}, "option use_later_idea"),
        ({"peft_type": "LOHA"}, "peft_type is LOHA"),
        ({"revision": "v2", "base_model_name_or_path": TINY}, "revision v2"),
    ],
    ids=lambda value: "" if isinstance(value, str) else next(iter(value)),
)
def test_what_cannot_be_loaded_as_it_was_trained_is_refused(tmp_path, base, changes, message):
    trained_adapter(tmp_path, base)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_a_pooler_that_nobody_saved_is_warned_of(tmp_path):
    base = untrained(tmp_path, "bert")
    file = f"{base}/model.safetensors"
    save_file({name: tensor for name, tensor in load_file(file).items() if "pooler" not in name}, file)
    trained_adapter(tmp_path, base)
    (warning,) = load(tmp_path)[2]
    assert "bert.pooler.dense.weight, so it starts at random" in warning
