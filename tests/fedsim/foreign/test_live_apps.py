"""Apps with pairs of texts, and apps that train with Opacus, or only say so."""

import copy
from dataclasses import replace

import peft
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from opacus import PrivacyEngine

from fedsim import InputError, RecordTruth
from fedsim.attack.candidate_files import read_candidates
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.outcome import against_the_truth
from fedsim.foreign.noise import REPEATED, TOO_LITTLE
from fedsim.foreign.pairs import take_over_pairs
from fedsim.models.hub import load_tokenizer
from fedsim.store.folder import RunFolder
from fedsim.training.batches import Batch
from fedsim.workflow.audit import AttackSettings, attack_stored
from strategies.audit import audit
from tests.attacks.test_confirm import made_up
from tests.grid import InProcessGrid
from tests.helpers import RECORDS, TINY, entries, model_plan, observe


def run_app(out, model, train, examples, **declared):
    """One round of two clients. `train` takes a copy of the model, and returns the module that is sent."""
    app = ClientApp(mods=[RecordTruth(out)])

    @app.train()
    def answer(message, context):
        arrays = ArrayRecord(train(copy.deepcopy(model)).state_dict())
        content = {"arrays": arrays, "metrics": MetricRecord({"num-examples": examples})}
        return Message(RecordDict(content), reply_to=message)

    strategy = audit(FedAvg(fraction_evaluate=0), model, load_tokenizer(TINY), out, **declared)
    strategy.start(InProcessGrid(2, app), ArrayRecord(model.state_dict()), 1)
    return CaptureFolder(out / "captures").observations()


def without_embeddings():
    model = model_plan().build()
    model.bert.embeddings.requires_grad_(False)
    return model


PAIRS = load_tokenizer(TINY)(
    *([each.text for each in side] for side in (RECORDS[:2], RECORDS[2:])), padding=True, return_tensors="pt"
)


def run_on(out, model, inputs, **declared):
    def train(model):
        model.eval()(**inputs, labels=torch.tensor([0, 1])).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        return model

    run_app(out, model, train, 2, batch_size=2, steps=1, optimizer="sgd", lr=1, dropout=False, **declared)
    return RunFolder(out)


@pytest.mark.parametrize("with_segments", [True, False])
@pytest.mark.parametrize("shown_by", ["update", "truth", "declaration"])
def test_attacks_give_pairs_the_segment_ids_that_the_app_gave_them(tmp_path, shown_by, with_segments):
    inputs = {name: each for name, each in PAIRS.items() if with_segments or name != "token_type_ids"}
    declared = {
        "update": {} if with_segments else {"pairs": True},
        "declaration": {"pairs": True, "segment_ids": with_segments},
    }
    model = model_plan().build() if shown_by == "update" else without_embeddings()
    folder = run_on(tmp_path / "audit", model, inputs, **declared.get(shown_by, {}))
    if shown_by == "truth":
        attack_stored(folder.path, [], AttackSettings(), False)
    observation = observe(folder)
    rebuilt, update = observation.model(), observation.update()["classifier.weight"]
    Batch(PAIRS.input_ids, PAIRS.attention_mask, torch.tensor([[0], [1]]), False).loss(rebuilt).backward()
    torch.testing.assert_close(rebuilt.classifier.weight.grad, -update)
    assert not list(against_the_truth(observation, folder))
    (tmp_path / "mine.csv").write_text("premise,hypothesis\n" + f"{RECORDS[0].text},{RECORDS[2].text}\n")
    (candidate,) = read_candidates(str(tmp_path / "mine.csv"), observation).candidates
    assert candidate.ids == PAIRS.input_ids[0][PAIRS.attention_mask[0] > 0].tolist()


def test_single_texts_are_not_taken_for_pairs(tmp_path):
    inputs = load_tokenizer(TINY)([each.text for each in RECORDS[:2]], padding=True, return_tensors="pt")
    take_over_pairs(folder := run_on(tmp_path / "audit", without_embeddings(), inputs))
    (tmp_path / "mine.csv").write_text("premise,hypothesis\nshe came home,he left early\n")
    with pytest.raises(InputError, match="captures are of single ones"):
        read_candidates(str(tmp_path / "mine.csv"), observe(folder))


def test_segment_ids_of_the_apps_own_making_are_named_as_a_weakness(tmp_path):
    inputs = {**PAIRS, "token_type_ids": PAIRS.input_ids % 2}
    folder = run_on(tmp_path / "audit", without_embeddings(), inputs)
    found = attack_stored(
        folder.path,
        entries([{"name": "untangle", "max_seconds": 0.1}]),
        AttackSettings(observers=["server"]),
        False,
    )
    assert "segment ids other than the tokenizer's" in found.attacks[0].outcome.weaknesses


def private_epoch(optimizer="sgd", multiplier=1.0, seed=None):
    records = made_up(20, 0)
    batch = load_tokenizer(TINY)([each.text for each in records], padding=True, return_tensors="pt")
    data = torch.utils.data.TensorDataset(batch.input_ids, batch.attention_mask, torch.arange(20) % 2)

    def train(model):
        kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer]
        model, private, loader = PrivacyEngine().make_private(
            module=model.train(),
            optimizer=kind([each for each in model.parameters() if each.requires_grad], lr=1e-3),
            data_loader=torch.utils.data.DataLoader(data, 16),
            noise_multiplier=multiplier,
            max_grad_norm=1.0,
            noise_generator=None if seed is None else torch.Generator().manual_seed(seed),
        )
        for ids, mask, labels in loader:
            private.zero_grad()
            model(input_ids=ids, attention_mask=mask, labels=labels).loss.backward()
            private.step()
        return model

    return train


def run_private(tmp_path, model, optimizer="sgd", **how):
    torch.manual_seed(0)
    declared = {"batch_size": 16, "epochs": 1, "optimizer": optimizer, "lr": 1e-3}
    noise = {"name": "dp_sgd", "noise_multiplier": 1.0, "max_grad_norm": 1.0}
    return run_app(
        tmp_path / "audit", model, private_epoch(optimizer, **how), 20, defenses=[noise], **declared
    )


def test_attacks_allow_for_the_noise_that_opacus_adds(tmp_path):
    for observation in run_private(tmp_path, without_embeddings()):
        view, name = observation.view(), "bert.encoder.layer.0.intermediate.dense.weight"
        # Opacus makes two steps of 10 records of this epoch, and the view is their mean gradient.
        assert view.noise[name] == pytest.approx(1 / 10 / 2**0.5, rel=0.05)
        assert float(view.update[name].std()) == pytest.approx(view.noise[name], rel=0.05)
        assert observation._capture.weaknesses == ()


@pytest.mark.parametrize(("how", "weakness"), [({"seed": 0}, REPEATED), ({"multiplier": 0.5}, TOO_LITTLE)])
def test_noise_that_is_not_as_declared_is_named(tmp_path, how, weakness):
    observations = run_private(tmp_path, without_embeddings(), **how)
    assert [each._capture.weaknesses for each in observations] == [(weakness,)] * 2


def with_lora():
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    return peft.get_peft_model(model_plan().build(), config)


@pytest.mark.parametrize("multiplier", [0.0, 1.0])
@pytest.mark.parametrize("build", [without_embeddings, with_lora])
def test_under_adam_only_noise_that_is_there_counts(tmp_path, build, multiplier):
    observation, _ = run_private(tmp_path, build(), "adam", multiplier=multiplier)
    allowances = []
    replace(observation, _on_view=allowances.append).view()
    assert allowances[0].noise_share > 0.9 if multiplier else allowances[0].noise_share < 0.5
