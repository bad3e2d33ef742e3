"""IA3, prompt tuning and prefix tuning against peft's own models."""

import peft
import pytest
import torch
import transformers

from fedsim import InputError, Training, load_model, trained_tensors
from fedsim.attack.local_run import LocalRun
from fedsim.config.loading import load_config
from fedsim.data.encoding import encode
from fedsim.data.tasks import find_task
from fedsim.defense.trained import save_model
from fedsim.foreign.declared import Declared
from fedsim.foreign.recorder import Recorder
from fedsim.models.building import build_model
from fedsim.models.hub import load_tokenizer
from fedsim.models.names import is_adapter_tensor, plain_name
from fedsim.planning.adapter import check_adapter
from fedsim.planning.model import build_checked, plan_model, read_checkpoint
from fedsim.store.folder import RunFolder
from fedsim.training.batches import Batch
from fedsim.workflow.audit_model import audit_model
from fedsim.workflow.pair import import_pair
from tests.attacks.test_confirm import MEMBERS, OTHERS, auc, confirm, on_trial
from tests.fedsim.models.untrained import untrained
from tests.grid import run_job
from tests.helpers import LABELS, RECORDS, TINY, entries, model_plan, observe, write_records

CONFIGS = {
    "ia3": peft.IA3Config,
    "prompt_tuning": lambda **options: peft.PromptTuningConfig(num_virtual_tokens=20, **options),
    "prefix_tuning": lambda **options: peft.PrefixTuningConfig(num_virtual_tokens=20, **options),
}


def batch_of(model, task):
    return Batch.of(
        encode(RECORDS, load_tokenizer(TINY), task=task, labels=LABELS[task], max_length=32), model
    )


def pefts_model(base, name, task):
    kind = getattr(transformers, f"AutoModelFor{find_task(task).head}")
    plain = kind.from_pretrained(base, num_labels=len(LABELS[task]))
    model = peft.get_peft_model(plain, CONFIGS[name](task_type=find_task(task).adapter_type))
    for tensor in trained_tensors(model).values():
        tensor.data += 0.05 * torch.randn_like(tensor)
    return model.eval()


@pytest.mark.parametrize(("kind", "task"), [("bert", "classification"), ("bert", "ner"), ("roberta", "ner")])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_way_in_gives_pefts_model(tmp_path, name, kind, task):
    base = untrained(tmp_path, kind)
    theirs = pefts_model(base, name, task)
    theirs.save_pretrained(tmp_path / "adapter")
    batch = batch_of(theirs.get_base_model(), task)
    # One record at a time, so that nothing rests on how peft pads.
    singles = [batch[[row]] for row in range(len(batch))]
    wanted = [theirs(input_ids=each.ids).logits[0, -each.ids.shape[1] :] for each in singles]

    config = load_config({"model": str(tmp_path / "adapter"), "task": task})
    plan = plan_model(config, read_checkpoint(config.model), LABELS[task])
    loaded = build_checked(plan, 32)
    assert check_adapter(plan, loaded) == []
    weights = {plain_name(key): each for key, each in trained_tensors(theirs).items()}
    tuned = model_plan(task, base).model_copy(update={"tunings": tuple(entries([{"name": name}]))}).build()
    assert weights.keys() == trained_tensors(loaded).keys() == trained_tensors(tuned).keys()
    tuned.load_state_dict(weights, strict=False)
    local_run = LocalRun(tmp_path / "run", plan)
    local_run.capture("a", RECORDS[:1], Training(batch_size=1))
    save_model(tmp_path / "saved", plan, weights)
    for ours in (loaded, tuned, observe(local_run.folder).model(), load_model(tmp_path / "saved")[0]):
        for logits, own in zip(batch.logits(ours.eval()), wanted, strict=True):
            torch.testing.assert_close(logits[: len(own)].view_as(own), own, atol=1e-4, rtol=1e-4)

    recorder = Recorder(theirs, plan.tokenizer(), Declared(batch_size=1, optimizer="sgd", lr=1, steps=1))
    assert recorder.plan.adapter == plan.adapter
    for message in (peft.get_peft_model_state_dict(theirs), theirs.state_dict()):
        named = recorder.naming.named(message)
        torch.testing.assert_close({key: named[key] for key in weights}, weights)


def test_prefix_tuning_is_refused_where_attention_has_no_cache(tmp_path):
    plan = model_plan(name=untrained(tmp_path, "distilbert"))
    with pytest.raises(InputError, match="cache of keys and values"):
        plan.model_copy(update={"tunings": tuple(entries([{"name": "prefix_tuning"}]))}).build()


@pytest.mark.parametrize("name", ["ia3", "prefix_tuning"])
def test_a_saved_adapter_is_imported_and_audited(tmp_path, name):
    config, first = CONFIGS[name](task_type="SEQ_CLS"), tmp_path / "first"
    model = peft.get_peft_model(build_model(TINY, "classification", LABELS["classification"], 7), config)
    model.save_pretrained(first)
    optimizer = torch.optim.AdamW(trained_tensors(model).values(), 1e-3)
    inputs = load_tokenizer(TINY)([each.text for each in MEMBERS], padding=True, return_tensors="pt")
    labels = torch.tensor([LABELS["classification"].index(each.label) for each in MEMBERS])
    model.eval()(**inputs, labels=labels).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path / "last")

    files = [folder / "adapter_model.safetensors" for folder in (first, tmp_path / "last")]
    import_pair(*files, str(first), tmp_path / "run", {"batch_size": 24, "optimizer": "adamw", "lr": 1e-3})
    observation = observe(RunFolder(tmp_path / "run"))
    assert any(map(is_adapter_tensor, observation.update()))
    assert auc(confirm(on_trial(observation, reference=[])).scores) > 0.95

    sides = {"trained": MEMBERS, "unused": OTHERS}
    records = tuple(write_records(tmp_path / f"{side}.jsonl", each) for side, each in sides.items())
    (result,) = audit_model(str(tmp_path / "last"), TINY, records, tmp_path / "out", {}).attacks
    assert ("a prompt whose first values are unknown" in result.outcome.weaknesses) == (name != "ia3")


@pytest.mark.parametrize("name", ["biases_only", "prefix_tuning"])
def test_a_failed_test_of_a_tuning_is_no_all_clear(tmp_path, name):
    clients = {"a": write_records(tmp_path / "a.jsonl", MEMBERS)}
    job = {"task": "classification", "split": [1, 0, 1], "attacks": ["confirm"], "observers": ["server"]}
    (row,) = run_job(tmp_path / "run", clients=clients, defenses=[name], control=False, **job)["attacks"]
    assert any("that no noise hides" in each for each in row["weaknesses"])
