import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from opacus.accountants import PRVAccountant
from transformers import AutoModelForSequenceClassification, pipeline

import fedsim
from defenses.dp_sgd import DpSgd
from defenses.private_head import PrivateHead, coordinates, features, mechanism, tags
from defenses.private_head.model import windows
from fedsim import Batch, Client, InputError, Record, Training, trained_tensors
from fedsim.base.seeds import torch_generator
from fedsim.client.round import ClientRound
from fedsim.config.loading import load_config
from fedsim.config.schema import PluginEntry
from fedsim.data.encoding import encode
from fedsim.defense.stacking import client_stack
from fedsim.defense.trained import save_model
from fedsim.models.families import families
from fedsim.planning.launch import Launch
from fedsim.planning.run import plan_run
from fedsim.workflow.job import Job
from tests.fedsim.models.untrained import untrained
from tests.fedsim.workflow.test_resuming import failing
from tests.grid import InProcess, run_job
from tests.helpers import RECORDS, TINY, final_weights, model_plan

TASKS = ["classification", "multilabel", "ner"]


@pytest.fixture(autouse=True)
def little_public_text(monkeypatch):
    monkeypatch.setattr(features, "_PUBLIC_RECORDS", 16)


def built(task, records=RECORDS, name=TINY):
    plan = model_plan(task, name).model_copy(update={"tunings": (PluginEntry(name="private_head"),)})
    return plan, plan.build(), encode(records, plan.tokenizer(), task=task, labels=plan.labels, max_length=32)


def answer(plan, model, encoded, client, seed=0, **options):
    weights = {name: tensor.detach().clone() for name, tensor in trained_tensors(model).items()}
    client = client or Client("a", len(encoded), model=plan)
    work = ClientRound(
        model,
        lambda _: [encoded],
        Training(upload="weights"),
        client,
        seed,
        [("head", PrivateHead(**options))],
    )
    return work.answer(weights).tensors


def config(**settings):
    return load_config({"model": TINY, "defenses": ["private_head"], "attacks": [], **settings})


@pytest.mark.parametrize("task", TASKS)
def test_each_persons_gradient_is_that_of_autograd_on_the_model(task):
    people = [replace(record, person=person) for record, person in zip(RECORDS, "abac", strict=True)]
    plan, model, encoded = built(task, people)
    batch, head = Batch.of(encoded, model), model.classifier
    found = features.features_of(model.eval(), batch, plan, {})
    space = coordinates.Coordinates(head, found.whitening)
    point = torch.randn(
        (len(space.directions), head.linear.in_features + 1), generator=torch_generator(0)
    ).requires_grad_()
    weight, bias = space.as_tensors(point)
    assert torch.allclose(space.point_of(weight, bias), point, atol=1e-3)

    fast = torch.cat([space.gradients(point.detach(), group) for group in found.groups])
    for row, person in zip(fast, found.order, strict=True):
        loss = 0
        for place in batch.rows_by_person()[person]:
            one = batch[[place]]
            rows = head.rows(model.base_model(one.ids)[0], one.mask)
            logits = F.linear(windows(rows, one.mask[:, : rows.shape[1]], head.offsets), weight, bias)
            if task == "ner":
                targets = tags.on_every_piece(one, plan.labels)
                weights = torch.where(one.labels < 0, features._LATER_PIECE_WEIGHT, 1)
                loss += (plan.objective.losses(logits, targets) * weights).sum()
            else:
                logits = plan.objective.class_logits(logits).view(*one.labels.shape, -1)
                loss += plan.objective.losses(logits, one.labels).sum()
        (slow,) = torch.autograd.grad(loss, point, retain_graph=True)
        assert torch.allclose(row * space.clip, slow.flatten(), atol=2e-3)


@pytest.mark.parametrize("task", TASKS)
def test_a_person_with_many_records_moves_each_sum_by_at_most_one(task, monkeypatch):
    many = [replace(RECORDS[0], person="anna")] * 20
    sums = []

    def blind(total, deviation, generator):
        """Both runs get the same answers, as in the proof of adaptive composition."""
        sums.append(total)
        return torch.ones_like(total)

    monkeypatch.setattr(mechanism, "add_secure_noise", blind)
    for records in (RECORDS[1:], RECORDS[1:] + many):
        plan, model, encoded = built(task, records)
        sums.append(answer(plan, model, encoded, None, steps=3))
    (*without, first), (*with_anna, second) = sums[:5], sums[5:]
    distances = [float((one - other).norm()) for one, other in zip(without, with_anna, strict=True)]
    assert max(distances) <= 1.001
    assert distances[:2] == pytest.approx([1, 1], abs=1e-3)
    # Nothing else of the records, not even their number, reaches the reply.
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize(("epsilon", "rounds"), [(1, 1), (3, 4), (8, 7)])
def test_the_noise_that_was_drawn_gives_the_booked_epsilon_in_opacus(epsilon, rounds, monkeypatch, tmp_path):
    drawn = []
    monkeypatch.setattr(mechanism, "add_secure_noise", lambda total, size, _: drawn.append(size) or total)
    plan, model, encoded = built("classification")
    for number in range(1, rounds + 1):
        client = Client("a", 4, number, rounds, tmp_path / "a.json", plan)
        answer(plan, model, encoded, client, target_epsilon=epsilon, steps=4)
    account, opacus = client.account(), PRVAccountant()
    assert epsilon - 1e-4 < account["epsilon"] <= epsilon
    ((noise, rate, steps),) = account["history"]
    assert (rate, steps) == (1, rounds)
    assert sum(each**-2 for each in drawn) == pytest.approx(rounds / noise**2)
    opacus.history = [(size, 1.0, drawn.count(size)) for size in set(drawn)]
    assert opacus.get_epsilon(1e-5, eps_error=0.05) == pytest.approx(epsilon, abs=0.1)


def test_it_shares_a_ledger_with_dp_sgd_and_keeps_to_a_cap(tmp_path):
    plan, model, encoded = built("classification")
    client = Client("a", 4, memory_file=tmp_path / "a.json", model=plan)
    sampled = DpSgd().configure(Training(batch_size=1), client)
    sampled.gradient(model, Batch.of([], model), torch_generator(0))
    model.zero_grad()
    before = client.account()["epsilon"]
    answer(plan, model, encoded, client)
    account = client.account()
    assert [rate for _, rate, _ in account["history"]] == [0.25, 1]
    assert account["epsilon"] > max(before, 3)
    with pytest.raises(RuntimeError, match="past max_epsilon"):
        answer(plan, model, encoded, client, max_epsilon=3)
    assert client.account() == account


def test_a_round_cannot_release_more_than_it_booked():
    spent = mechanism.Mechanism(1, torch_generator(0))
    spent.release([], torch.zeros(2), 0.6)
    with pytest.raises(RuntimeError, match="exceed"):
        spent.release([], torch.zeros(2), 0.6)


def test_a_gradient_that_overflows_adds_nothing():
    rows = torch.tensor([[3.0, 4.0], [math.inf, 0], [math.nan, 1], [3e38, 3e38], [0.1, 0]])
    assert mechanism.clipped_sum(rows).tolist() == pytest.approx([0.7, 0.8])


def test_decoding_finds_the_best_of_all_paths_whatever_the_padding():
    names = ["B-a", "I-b", "O", "I-a", "B-b"]
    logits = 3 * torch.randn(20, 6, 5, generator=torch_generator(0))
    mask = (torch.arange(6) < torch.arange(20)[:, None] % 4 + 3).long()
    moves = tags.transitions(names).tolist()
    for scores, length, found in zip(
        logits.tolist(), mask.sum(1), tags.decode(logits, mask, names), strict=True
    ):
        best = max(
            itertools.product(range(5), repeat=length - 2),
            key=lambda path: (
                sum(scores[place][tag] for place, tag in enumerate(path, 1))
                + sum(moves[earlier][later] for earlier, later in itertools.pairwise((2, *path)))
            ),
        )
        assert tuple(found.argmax(1)[1 : length - 1].tolist()) == best
        assert not names[best[0]].startswith("I-")


@pytest.mark.parametrize(
    ("given", "rounds", "strategy"),
    [
        ({"task": "multilabel"}, 4, "fedavg"),
        ({"rounds": 9}, 9, "fedavg"),
        ({"upload": "gradients"}, 8, "fedsgd"),
    ],
)
def test_it_brings_the_settings_that_the_user_leaves_out(given, rounds, strategy):
    settings = config(**given, server={"min_clients": 2})
    assert (settings.rounds, settings.server.strategy, settings.server.min_clients) == (rounds, strategy, 2)
    assert client_stack(settings, "legal")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"server": {"strategy": "fedadam"}}, "plain mean"),
        ({"upload": "gradients", "server": {"lr": 1e-3}}, "plain mean"),
        ({"task": "mlm"}, "learns from labels"),
        ({"defenses": ["private_head", "dp_sgd"]}, "another defense computes"),
        ({"defenses": ["lora", "private_head"]}, "Drop the adapter"),
        ({"defenses": ["private_head", "lora"]}, "lora"),
        ({"defenses": [{"name": "private_head", "layers": 3}]}, "of only 2"),
        ({"defenses": [{"name": "private_head", "target_epsilon": -1}]}, "greater than 0"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(given, message):
    with pytest.raises(InputError, match=message):
        plan_run(config(clients={"a": "builtin:medical"}, gradient_canaries=False, **given), Launch())


def run(out, **settings):
    return Job(config(private_seed=0, max_length=32, **settings), InProcess()).run(out).as_data()


def test_clients_with_different_labels_learn_from_one_pass_of_the_encoder(tmp_path, monkeypatch):
    encoded, encode_rows = [], features._encode
    monkeypatch.setattr(
        features, "_encode", lambda *given: encoded.append(len(given[2])) or encode_rows(*given)
    )
    results = run(tmp_path, clients={"a": "builtin:medical", "b": "builtin:legal"})
    assert results["utility"]["test"] > 60
    assert (encoded.count(309), encoded.count(326)) == (1, 1)
    for client in results["clients"]:
        privacy = client["privacy"]
        assert privacy["epsilon"] == pytest.approx(3, abs=1e-4)
        assert privacy["canaries"]["noise_multiplier"] == pytest.approx(privacy["noise_multiplier"], rel=0.5)
        assert client["guarantees"]["server"]["ceiling"] < 10
    model, tokenizer = fedsim.load_model(tmp_path / "model")
    logits = model(**tokenizer("On examination 174 cm, 67 kg.", return_tensors="pt")).logits
    assert [model.config.id2label[each] for each in logits[0, 3:5].argmax(1).tolist()] == [
        "B-height",
        "I-height",
    ]


def test_it_resumes_to_the_same_head_and_budget_and_trains_under_secure_aggregation(tmp_path):
    job = {"task": "classification", "rounds": 3, "gradient_canaries": False, "defenses": ["private_head"]}
    whole = run_job(tmp_path / "whole", **job)
    with pytest.raises(fedsim.RunError, match="on purpose"):
        run_job(tmp_path / "run", failing("train", 3), **job)
    resumed = run_job(tmp_path / "run", resume=True, **job)
    torch.testing.assert_close(
        final_weights(tmp_path / "run"), final_weights(tmp_path / "whole"), rtol=0, atol=0
    )
    masked = run_job(tmp_path / "masked", **{**job, "defenses": ["private_head", "secure_aggregation"]})
    for found in (whole, resumed, masked):
        assert found["utility"]["test"] > 90
        assert [each["privacy"]["epsilon"] for each in found["clients"]] == pytest.approx([3, 3], abs=1e-4)


def test_canaries_catch_a_head_that_does_not_clip(tmp_path, monkeypatch):
    monkeypatch.setattr(mechanism, "clipped_sum", lambda rows: rows.sum(0))
    with pytest.raises(fedsim.RunError, match="canaries"):
        run(tmp_path, task="classification", clients={"a": "builtin:medical"}, rounds=1)


def test_a_record_of_no_words_trains():
    plan, model, encoded = built("ner", [Record("\u200b"), *RECORDS])
    assert all(each.isfinite().all() for each in answer(plan, model, encoded, None, steps=2).values())


@pytest.mark.parametrize("task", TASKS)
def test_the_saved_model_predicts_as_the_trained_one_and_is_stock_but_for_ner(task, tmp_path):
    plan, model, encoded = built(task)
    save_model(tmp_path, plan, answer(plan, model, encoded, None, noise_multiplier=0, steps=3))
    loaded, tokenizer = fedsim.load_model(tmp_path)
    if task != "ner":
        loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    texts = [record.text for record in RECORDS]
    padded = loaded(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    for text, found in zip(texts, padded, strict=True):
        wanted = model.eval()(**tokenizer(text, return_tensors="pt")).logits[0]
        assert torch.allclose(found[: len(wanted)].softmax(-1), wanted.softmax(-1), atol=0.01)
    if task == "ner":
        found = pipeline("ner", model=loaded, tokenizer=tokenizer, aggregation_strategy="first")(texts[0])
        assert [each["word"] for each in found] == ["anna berg", "asthma"]
    else:
        assert pipeline("text-classification", str(tmp_path))(texts[0])[0]["label"] == "medical"


@pytest.mark.parametrize("kind", [family.model_types[0] for family in families() if family.prefix != "bert"])
def test_every_family_trains_and_loads_again(kind, tmp_path):
    name = untrained(tmp_path, kind, num_hidden_layers=3)
    plan, model, encoded = built("classification", name=name)
    save_model(tmp_path / "out", plan, answer(plan, model, encoded, None, steps=2))
    loaded, batch = fedsim.load_model(tmp_path / "out")[0], Batch.of(encoded, model)
    assert torch.allclose(batch.logits(loaded), batch.logits(model.eval()), atol=0.05)
    assert (tmp_path / "out/model.safetensors").exists() or kind not in ("distilbert", "electra", "roberta")
