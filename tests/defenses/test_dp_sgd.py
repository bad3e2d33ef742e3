import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from opacus.accountants import PRVAccountant, RDPAccountant

from defenses.dp_sgd import DpSgd, clipping
from defenses.dp_sgd.accounting import Budget
from defenses.dp_sgd.clipping import private_gradient
from defenses.local_steps import LocalSteps
from fedsim import Client, Training
from fedsim.data.encoding import encode
from fedsim.defense.hooks import DefenseError, configure_training
from fedsim.models import trained_tensors
from fedsim.models.hub import load_tokenizer
from fedsim.training.batches import Batch, draw_batches
from fedsim.training.local import train_locally
from tests.grid import run_job
from tests.helpers import LABELS, RECORDS, ROOT, TINY, entries, model_plan

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


def build(task="classification", tunings=()):
    model = model_plan(task).model_copy(update={"tunings": tuple(entries(tunings))}).build()
    return model, encode(RECORDS, load_tokenizer(TINY), task=task, labels=LABELS[task], max_length=32)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


FROZEN_A = {"name": "lora", "freeze_a": True}


@pytest.mark.parametrize("task", ["classification", "ner"])
@pytest.mark.parametrize(
    "tunings",
    [
        [],
        ["lora"],
        [FROZEN_A],
        ["freeze_embeddings"],
        ["biases_only"],
        ["ia3"],
        ["prompt_tuning"],
        ["prefix_tuning"],
    ],
    ids=str,
)
@pytest.mark.parametrize("persons", ["abcd", "abaca"])
def test_the_clipped_sum_equals_a_loop_over_people(task, tunings, persons, monkeypatch):
    monkeypatch.setattr(clipping, "_TOKENS_AT_ONCE", 36)
    model, records = build(task, tunings)
    records = [replace(record, person=person) for record, person in zip(records * 2, persons, strict=False)]
    tensors, sums = list(trained_tensors(model).values()), dict.fromkeys(persons, 0)
    for record in records:
        ids, labels = torch.tensor([record.ids]), torch.tensor([record.labels])
        sums[record.person] += flat(torch.autograd.grad(model(input_ids=ids, labels=labels).loss, tensors))
    gradients = [each.double() for each in sums.values()]
    # Between the people's norms, so that some are clipped and some are not.
    norm = float(torch.stack([each.norm() for each in gradients]).quantile(0.4))
    expected = sum(each * min(1, norm / each.norm()) for each in gradients) / 5
    training = DpSgd(noise_multiplier=0, max_grad_norm=norm).configure(
        Training(batch_size=5, dropout=0), Client("a", 50)
    )
    found = flat(train_locally(model, [Batch.of(records, model)], training, seed=0).values())
    assert (found - expected).norm() < 1e-4 * expected.norm()
    assert not any(layer._forward_hooks for layer in model.modules() if layer is not model)


@pytest.mark.parametrize(("physical", "largest"), [(None, 1024 // 7), (16, 16)])
def test_a_person_of_200_notes_passes_in_parts_and_counts_once(physical, largest):
    (model, records), sizes = build(tunings=["biases_only"]), []
    model.register_forward_pre_hook(
        lambda _, __, given: sizes.append(len(given["input_ids"])), with_kwargs=True
    )
    notes = [replace(records[0], ids=records[0].ids[:7], person="a")] * 200
    defense = DpSgd(noise_multiplier=0, max_grad_norm=0.01, physical_batch_size=physical)
    training = defense.configure(Training(batch_size=1), Client("a", 249, people=50))
    found = flat(train_locally(model, [Batch.of(notes, model)], training, seed=0).values())
    assert found.norm() == pytest.approx(0.01, rel=1e-3)
    assert (max(sizes), sum(sizes)) == (largest, 200)


@pytest.mark.parametrize(("asked", "size", "steps"), [(10, 10, 2 * 3), (50, 25, 2)])
def test_the_batch_and_the_epoch_count_people(asked, size, steps):
    two_epochs = Training(batch_size=asked, steps=2 * 100 // asked, sampling="epochs")
    training = DpSgd().configure(two_epochs, Client("a", 100, people=25))
    assert (training.batch_size, training.steps, training.by_person) == (size, steps, True)


@pytest.mark.parametrize(
    ("tuning", "trained"), [("biases_only", ("bias", "classifier")), (FROZEN_A, ("lora_B", "classifier"))]
)
def test_the_small_tunings_train_what_they_name(tuning, trained):
    kinds = [[kind in name for kind in trained] for name in trained_tensors(build(tunings=[tuning])[0])]
    assert all(map(any, kinds))
    assert [True, False] in kinds
    assert "classifier.weight" in trained_tensors(build(tunings=[tuning])[0])


def book(file, *units):
    for unit in units:
        client = Client("a", 100, memory_file=file, unit=unit)
        Budget(client, 2, 0.25, 1e-5, "rdp", None).spend_step()
    return client.account()["unit"], [tuple(run) for run in client.account()["history"]]


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        (["person", "person"], ("person", [(2, 0.25, 2)])),
        (["record", "person", "person"], ("record", [(2, 0.25, 1), (1, 0.25, 2)])),
        (["person", "record", "record"], ("record", [(1, 0.25, 1), (2, 0.25, 2)])),
    ],
)
def test_a_ledger_of_mixed_units_holds_for_a_record_only(tmp_path, units, expected):
    assert book(tmp_path / "a.json", *units) == expected


def test_a_ledger_without_a_unit_holds_for_a_record(tmp_path):
    file = shutil.copy(ROOT / "tests/stored/format-3-ledger/a.json", tmp_path / "a.json")
    assert book(file, "person") == ("record", [(0.5, 0.25, 1), (1, 0.25, 1)])


@pytest.mark.parametrize(("person", "people"), [("mrn", 12), (None, 21)], ids=["named", "copies"])
def test_a_run_protects_people_and_stores_none_of_their_ids(tmp_path, capsys, person, people):
    rows = [
        f"ZQ{n % 12}X,{'the same again' if n < 40 else f'note {n} is here'},{'ab'[n % 2]}" for n in range(60)
    ]
    (tmp_path / "notes.csv").write_text("\n".join(["mrn,text,label", *rows]))
    (client,) = run_job(
        tmp_path / "run",
        clients={"a": {"path": str(tmp_path / "notes.csv"), "person": person}},
        task="classification",
        split=[1, 0, 0],
        batch_size=6,
        upload="weights",
        training={"epochs": 1},
        defenses=["biases_only", "dp_sgd"],
    )["clients"]
    privacy = client["privacy"]
    assert (client["records"]["train"], client["people"]["train"]) == (60, people)
    assert (privacy["unit"], privacy["sample_rate"], privacy["steps"]) == (
        "person" if person else "record",
        6 / people,
        -(-people // 6),
    )
    assert privacy["canaries"]["noise_multiplier"] == pytest.approx(1, rel=0.2)
    assert f"60 training records of {people} people" in capsys.readouterr().err
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert not [file for file in files if b"zq11x" in file.read_bytes().lower()]


def test_an_empty_batch_gives_the_noise_alone():
    model, _ = build()
    private_gradient(model.train(), Batch.of([], model), 2.0, 1.5, 4, torch.Generator().manual_seed(0))
    assert flat(tensor.grad for tensor in model.parameters()).std() == pytest.approx(2.0 * 1.5 / 4, rel=0.01)


def test_batches_are_drawn_by_poisson():
    training = DpSgd().configure(Training(batch_size=2, steps=2000), Client("a", 100))
    sizes = torch.tensor([len(batch) for batch in draw_batches(100, training, 1, seed=0)]).double()
    assert sizes.mean() == pytest.approx(2, rel=0.1)
    assert sizes.var() == pytest.approx(2 * 0.98, rel=0.1)
    assert (sizes == 0).double().mean() == pytest.approx(0.98**100, abs=0.03)


def spend(defenses, memory_file, round_number, rounds=3):
    """One round on a client that knows only what is on disk."""
    client, (model, records) = Client("a", 100, round_number, rounds, memory_file), build(tunings=["lora"])
    training = configure_training(
        [(type(each).__name__, each) for each in defenses], Training(batch_size=10), client
    )
    train_locally(model, [Batch.of(records[:1], model)] * training.steps, training, seed=0)
    return client.recall("privacy")


@pytest.mark.parametrize(("name", "kind"), [("rdp", RDPAccountant), ("prv", PRVAccountant)])
def test_epsilon_equals_opacus_across_restarts(tmp_path, name, kind):
    accountant = kind()
    for round_number, noise in enumerate((1.2, 1.2, 2.0), 1):
        defenses = [DpSgd(noise_multiplier=noise, accountant=name), LocalSteps(steps=2)]
        spent = spend(defenses, tmp_path / "a.json", round_number)
        for _ in range(2):
            accountant.step(noise_multiplier=noise, sample_rate=0.1)
    assert spent["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5))
    assert spent["steps"] == 6


def test_a_target_epsilon_is_met_by_the_last_round(tmp_path):
    for round_number in (1, 2, 3):
        spent = spend([DpSgd(target_epsilon=2), LocalSteps(steps=2)], tmp_path / "a.json", round_number)
    assert 1.98 <= spent["epsilon"] <= 2


def test_the_cap_stops_a_round_before_it_spends(tmp_path):
    first = spend([DpSgd()], tmp_path / "a.json", 1)
    with pytest.raises(DefenseError, match="past max_epsilon"):
        spend([DpSgd(max_epsilon=first["epsilon"] + 0.01)], tmp_path / "a.json", 2)
    assert Client("a", 100, memory_file=tmp_path / "a.json").recall("privacy")["steps"] == 1


def test_without_noise_epsilon_is_unbounded(tmp_path):
    assert spend([DpSgd(noise_multiplier=0)], tmp_path / "a.json", 1)["epsilon"] is None


def test_epsilon_is_never_negative(tmp_path):
    assert spend([DpSgd(noise_multiplier=500, delta=0.009)], tmp_path / "a.json", 1)["epsilon"] == 0


def test_the_tighter_accountant_reaches_what_rdp_cannot(tmp_path):
    spent = spend([DpSgd(target_epsilon=0.1, accountant="prv")], tmp_path / "a.json", 1, rounds=1)
    assert 0.08 <= spent["epsilon"] <= 0.1


def test_steps_taken_side_by_side_on_one_ledger_are_all_booked(tmp_path):
    def take_steps(_):
        for _ in range(4):
            Budget(Client("a", 100, memory_file=tmp_path / "a.json"), 1, 0.1, 1e-5, "rdp", None).spend_step()

    # Each thread opens the lock file for itself, as a process does.
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(take_steps, range(3)))
    assert Client("a", 100, memory_file=tmp_path / "a.json").recall("privacy")["steps"] == 12


@pytest.mark.parametrize(
    ("records", "delta"), [(50, 1e-5), (10_000, 1e-5), (10_001, 1e-6), (2_500_000, 1e-8)]
)
def test_the_default_delta_is_well_below_one_over_the_records(records, delta):
    client, (model, encoded) = Client("a", records), build(tunings=["lora"])
    train_locally(model, [Batch.of(encoded, model)], DpSgd().configure(Training(), client), seed=0)
    assert client.recall("privacy")["delta"] == delta


@pytest.mark.parametrize(("records", "delta"), [(100, 0.01), (100, 0.5), (200_000, 1e-5)])
def test_a_delta_that_would_allow_publishing_a_record_is_refused(records, delta):
    with pytest.raises(ValueError, match="not below one over"):
        DpSgd(delta=delta).configure(Training(), Client("a", records))


@pytest.mark.parametrize("persons", [(), ("a", "a", "b", "b")])
def test_a_person_whose_gradient_overflows_adds_nothing_and_fails_nothing(persons):
    agreed = model_plan()
    model, tokenizer = agreed.build(), agreed.tokenizer()
    records = encode(RECORDS, tokenizer, task=agreed.task, labels=agreed.labels, max_length=16)
    batch = replace(Batch.of(records, model), persons=persons)
    model.get_input_embeddings().weight.data[tokenizer("asthma").input_ids[1]] = 3e38

    def gradient(rows):
        with Training(dropout=0).applied_to(model):
            private_gradient(model, batch[rows], 1.0, 0.0, 4, torch.Generator())
            return torch.cat([tensor.grad.flatten() for tensor in model.parameters()])

    assert not batch[[0]].loss(model).isfinite()
    others = gradient([2, 3] if persons else [1, 2, 3])
    assert others.any()
    torch.testing.assert_close(gradient([0, 1, 2, 3]), others)
