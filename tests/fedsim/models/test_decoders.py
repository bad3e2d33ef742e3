"""Decoders against transformers' and peft's own arithmetic, under every defense."""

import math

import peft
import pytest
import torch
import transformers

import fedsim
from attacks.untangle.prefixes.decoder import Decoder, Prefix
from defenses.dp_sgd import DpSgd
from fedsim import Batch, Client, InputError, Training, family_among, family_of, trained_tensors
from fedsim.base.plugins import installed_names, is_shipped
from fedsim.data.encoding import encode
from fedsim.defense.trained import save_model
from fedsim.models.families import families
from fedsim.training.local import train_locally
from fedsim.training.perplexity import measure_losses
from tests.decoders import KINDS, capture, decoder, plan_of
from tests.helpers import RECORDS, entries, model_plan, observe

LISTED = [kind for family in families() if family.is_causal for kind in family.model_types]


def encoded(plan):
    return encode(RECORDS, plan.tokenizer(), task=plan.task, labels=plan.labels, max_length=32)


def own_loss(model, record):
    ids = torch.tensor([record.ids])
    return model(ids, labels=ids if len(record.labels) > 1 else torch.tensor(record.labels)).loss


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


@pytest.mark.parametrize("kind", LISTED)
@pytest.mark.parametrize("task", ["causal_lm", "classification"])
def test_a_padded_batch_has_transformers_own_losses(kind, task):
    plan = plan_of(kind, task)
    model, records = plan.build().eval(), encoded(plan)
    expected = torch.stack([own_loss(model, each) for each in records])
    torch.testing.assert_close(Batch.of(records, model).record_losses(model), expected)
    assert family_among(trained_tensors(model)) is family_of(model.config)


@pytest.mark.parametrize("kind", LISTED)
@torch.no_grad()
def test_a_prefix_grows_as_the_model_computes(kind):
    model, seen, ids = plan_of(kind).build().eval(), [], list(range(5, 15))
    for depth in range(2):
        layer = model.get_submodule(family_of(model.config).layer(depth).contract)
        layer.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0][0]))
    model(torch.tensor([ids]))
    layers, prefix, expected = Decoder(model, 2), Prefix(), seen[:2]
    for place, token in enumerate(ids):
        found = [each[1] for each in layers.following(prefix, torch.tensor([3, token]))]
        torch.testing.assert_close(found, [each[place] for each in expected], atol=1e-5, rtol=1e-4)
        prefix = layers.extended(prefix, token)


def test_perplexity_is_that_of_all_tokens():
    plan = plan_of("gpt2")
    model, records = plan.build().eval(), encoded(plan)
    total = sum(own_loss(model, each).item() * (len(each.ids) - 1) for each in records)
    expected = math.exp(total / sum(len(each.ids) - 1 for each in records))
    assert measure_losses(model, records).perplexity == pytest.approx(expected, rel=1e-4)


def test_accumulated_passes_give_the_step_of_trainer(tmp_path):
    plan = plan_of("llama")
    ours, theirs, records = plan.build(), plan.build(), encoded(plan)
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=4, max_steps=1, optim="sgd",
        learning_rate=0.1, max_grad_norm=0, save_strategy="no", dataloader_pin_memory=False,
    )  # fmt: skip
    rows = [{"input_ids": each.ids, "labels": each.ids} for each in records]
    transformers.Trainer(theirs, arguments, train_dataset=rows).train()
    found = train_locally(ours, [Batch.of(records, ours)], Training.from_training_arguments(arguments), 0)
    torch.testing.assert_close(found, {name: each.detach() for name, each in trained_tensors(theirs).items()})


@pytest.mark.parametrize("kind", [*KINDS, "mistral"])
@pytest.mark.parametrize("tunings", [[], ["lora"]])
def test_dp_sgd_clips_each_records_own_gradient(kind, tunings):
    plan = plan_of(kind, tunings=entries(tunings))
    model, records = plan.build().eval(), encoded(plan)
    tensors = list(trained_tensors(model).values())
    own = [flat(torch.autograd.grad(own_loss(model, each), tensors)) for each in records]
    expected = sum(0.01 * each / each.norm() for each in own) / 4
    training = DpSgd(noise_multiplier=0, max_grad_norm=0.01).configure(Training(dropout=0), Client("a", 50))
    found = train_locally(model, [Batch.of(records, model)], training, 0)
    assert (flat(found.values()) - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("kind", [*KINDS, "mistral"])
def test_lora_trains_what_peft_would(tmp_path, kind):
    theirs = peft.get_peft_model(
        plan_of(kind).build(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=kind == "gpt2")
    )
    theirs.save_pretrained(tmp_path)
    expected = set(trained_tensors(theirs.get_base_model()))
    assert set(trained_tensors(plan_of(kind, tunings=entries(["lora"])).build())) == expected
    assert set(trained_tensors(plan_of(kind, adapter={}, adapter_folder=str(tmp_path)).build())) == expected


OPTIONS = {name: {"probes": 1} for name in ("optimal_dp_sgd", "optimal_noise", "optimal_prune")}
# Secure aggregation needs a federation.
DEFENSES = [
    name
    for name in installed_names("defense")
    if is_shipped("defense", name) and name != "secure_aggregation"
]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", DEFENSES)
def test_every_defense_trains_or_says_why_not(tmp_path, kind, name):
    defenses = [{"name": name, **OPTIONS.get(name, {})}]
    if name == "private_head" or (name, kind) == ("biases_only", "llama"):
        with pytest.raises(ValueError, match=r"learns from labels|nothing to train"):
            capture(tmp_path, plan_of(kind), defenses=defenses)
        return
    update = flat(
        observe(capture(tmp_path, plan_of(kind), defenses=defenses, max_length=16)).view().update.values()
    )
    assert update.isfinite().all()
    assert update.any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tuning", ["lora", "ia3", "prompt_tuning", "prefix_tuning"])
def test_a_tuned_model_is_saved_whole(tmp_path, kind, tuning):
    plan = plan_of(kind, tunings=entries([tuning]))
    model = plan.build()
    batch = Batch.of(encoded(plan), model)
    save_model(tmp_path, plan, train_locally(model, [batch], Training(upload="weights", lr=1), 0))
    torch.testing.assert_close(
        batch.record_losses(fedsim.load_model(tmp_path)[0]), batch.record_losses(model.eval())
    )
    torch.testing.assert_close(batch[[0]].loss(model), batch.record_losses(model)[0])


def test_a_task_that_the_model_cannot_learn_is_refused():
    with pytest.raises(InputError, match="cannot fill in masks"):
        model_plan("mlm", decoder("gpt2")).build()
    with pytest.raises(InputError, match="needs a decoder"):
        model_plan("mlm").model_copy(update={"task": "causal_lm"}).build()
    with pytest.raises(InputError, match="reads the padding"):
        plan_of("gpt2", "classification", tunings=entries(["prompt_tuning"])).build()
