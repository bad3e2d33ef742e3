"""A round against the weights that transformers' own `Trainer` ends at."""

import copy

import pytest
import torch
import transformers
from opacus.accountants import RDPAccountant

from fedsim import Training, total_norm
from fedsim.base.errors import InputError
from fedsim.config.loading import load_config
from fedsim.data.encoding import encode
from fedsim.data.records import Record
from fedsim.models.hub import load_tokenizer
from fedsim.planning.run import plan_training
from fedsim.store.folder import RunFolder
from fedsim.training.batches import Batch
from fedsim.training.local import train_locally
from tests.grid import run_job
from tests.helpers import LABELS, RECORDS, TINY, attack, capture, model_plan, observe, write_records

USUAL = {"weight_decay": 0.1, "warmup_steps": 0.3, "learning_rate": 1e-3, "gradient_accumulation_steps": 2}
SGD = {**USUAL, "optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "cosine"}


def arguments(folder, **given):
    fixed = {"use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return transformers.TrainingArguments(folder, **{"per_device_train_batch_size": 2, **fixed, **given})


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)


@pytest.mark.parametrize(
    ("task", "given"),
    [
        ("classification", {}),
        ("classification", {**USUAL, "adam_beta2": 0.9, "adam_epsilon": 1e-6}),
        ("classification", {**SGD, "bf16": True}),
        ("ner", SGD),
        ("ner", {**SGD, "max_grad_norm": 0, "warmup_steps": 1, "lr_scheduler_type": "inverse_sqrt"}),
    ],
)
def test_a_round_ends_at_trainers_weights(tmp_path, task, given):
    tokenizer, args = load_tokenizer(TINY), arguments(tmp_path, num_train_epochs=2, **given)
    # Seven records leave a short last step, whose last pass is short too.
    records = encode([*RECORDS, *RECORDS[:3]], tokenizer, task=task, labels=LABELS[task], max_length=32)
    theirs = model_plan(task).build()
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    ours, start = copy.deepcopy(theirs), copy.deepcopy(theirs.state_dict())
    rows = [
        {"input_ids": each.ids, "labels": each.labels if task == "ner" else each.labels[0]}
        for each in records
    ]
    collator = "DataCollatorForTokenClassification" if task == "ner" else "DataCollatorWithPadding"
    InOrder(theirs, args, getattr(transformers, collator)(tokenizer), rows).train()

    training = Training.from_training_arguments(args, len(records))
    size = training.batch_size
    batches = [Batch.of(records[at : at + size], ours) for at in range(0, len(records), size)] * 2
    assert len(batches) == training.steps
    reply = train_locally(ours, batches, training, 0)
    # Adam blows up the rounding errors that are all of a key bias's gradient.
    wanted = {name: each.detach() for name, each in theirs.named_parameters() if "key.bias" not in name}
    error, change = ({name: each - side[name] for name, each in wanted.items()} for side in (reply, start))
    assert total_norm(error) < 1e-3 * total_norm(change)
    table = "bert.embeddings.word_embeddings.weight"
    assert torch.equal(training.decayed(table, start[table])[-100:], wanted[table][-100:])


def test_the_config_takes_trainers_names(tmp_path):
    keys = {key: value for key, value in USUAL.items() if key != "learning_rate"} | {"bf16": True}
    own = {"optimizer": "adamw", "lr": 5e-5, "epochs": 3, "max_grad_norm": 1, "lr_scheduler_type": "linear"}
    config = load_config({"upload": "weights", "batch_size": 2, "training": keys | own})
    training = plan_training(config, 10)
    assert training == Training.from_training_arguments(arguments(tmp_path, **keys), 10)
    assert training == Training.model_validate_json(training.model_dump_json())
    assert (training.batch_size, training.steps) == (4, 9)
    assert training.rates() == pytest.approx([5e-5 * each / 6 for each in (0, 2, 4, 6, 5, 4, 3, 2, 1)])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"optim": "adafactor"}, "optim=adafactor"),
        ({"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ({"num_train_epochs": 1.5}, "num_train_epochs"),
        ({"max_steps": 1, "warmup_steps": 5}, "learns nothing"),
    ],
)
def test_what_cannot_be_replayed_is_refused(tmp_path, given, cause):
    with pytest.raises(InputError, match=cause):
        Training.from_training_arguments(arguments(tmp_path, **given), 8)


def test_attacks_see_the_gradient_through_trainers_settings(tmp_path):
    plain = observe(capture(tmp_path / "plain", RECORDS)).view().update
    keys = {"upload": "weights", "lr": 1.0, "weight_decay": 0.1, "micro_batch_size": 2}
    view = observe(capture(tmp_path / "added up", RECORDS, **keys)).view()
    torch.testing.assert_close(view.update, plain, atol=1e-5, rtol=1e-3)
    clipped = observe(capture(tmp_path / "clipped", RECORDS, max_grad_norm=0.5, **keys)).view()
    assert (view.unknown_scale, clipped.unknown_scale) == (False, True)
    scale = total_norm(clipped.update) / total_norm(plain)
    assert scale < 0.5
    torch.testing.assert_close(
        clipped.update, {n: each * scale for n, each in plain.items()}, atol=1e-5, rtol=1e-3
    )


def test_dp_sgd_accounts_for_a_whole_accumulated_step(tmp_path):
    records = [Record(f"case number {number}", "ab"[number % 2]) for number in range(40)]
    local = {"gradient_accumulation_steps": 4, "epochs": 1, "max_grad_norm": 1, "bf16": True}
    results = run_job(
        tmp_path / "run",
        clients={"a": write_records(tmp_path / "a.jsonl", records)},
        task="classification",
        split=[1, 0, 0],
        upload="weights",
        training={**local, "lr_scheduler_type": "linear"},
        defenses=["biases_only", {"name": "dp_sgd", "noise_multiplier": 2, "accountant": "rdp"}],
        gradient_canaries=False,
    )
    accountant = RDPAccountant()
    accountant.history = [(2, 8 / 40, 5)]
    assert results["clients"][0]["privacy"]["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5))
    # The noise is all but the whole update, so attacks must be told of just that much.
    view = observe(RunFolder(tmp_path / "run")).view()
    rates = torch.tensor([5.0, 4, 3, 2, 1])
    name = "bert.encoder.layer.0.intermediate.dense.bias"
    assert view.noise[name] == pytest.approx(float(2 / 8 * rates.norm() / rates.sum()), rel=0.01)
    assert float(view.update[name].std()) == pytest.approx(view.noise[name], rel=0.1)


def test_untangle_reads_a_trainers_step_and_names_half_precision(tmp_path):
    keys = {"upload": "weights", "weight_decay": 0.01, "max_grad_norm": 1, "lr_scheduler_type": "linear"}
    row = attack(capture(tmp_path, RECORDS[:2], micro_batch_size=1, bf16=True, **keys), "untangle")
    assert sorted(row["texts"]) == sorted(each.text for each in RECORDS[:2])
    assert row["weaknesses"] == ["training in half precision"]
