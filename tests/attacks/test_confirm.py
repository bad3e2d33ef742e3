"""confirm on real captures of the tiny BERT."""

import math
import random
from dataclasses import replace

import pytest
import torch

from attacks.confirm import Confirm, roster, trial
from attacks.confirm.evidence import less_their_values
from attacks.confirm.gradients import Factors, batches, factors, squared_norms
from attacks.confirm.matching import explained_away
from attacks.confirm.path import Path, Point, displacement
from attacks.confirm.vocabulary import Vocabulary
from attacks.confirm.whitening import Moments, layer_filter
from benchmarks.confirm import TRAINER, separation, with_value
from fedsim import AttackContext, Candidate, NotApplicable, Training
from fedsim.attack.local_run import LocalRun
from fedsim.attack.observation import CaptureFolder
from fedsim.base.seeds import derive_seed
from fedsim.data.encoding import encode
from fedsim.data.records import Entity, Record
from fedsim.models.hub import load_tokenizer
from fedsim.training.batches import draw_batches
from tests.fedsim.models.untrained import untrained
from tests.helpers import LABELS, TINY, capture, entries, model_plan, observe

FROZEN = {"name": "freeze_embeddings"}
EPOCH = {"upload": "weights", "optimizer": "adamw", "lr": 1e-4, "batch_size": 4, "steps": 6, "dropout": 0}
WORDS = sorted(word for word in load_tokenizer(TINY).get_vocab() if word.isascii() and word.isalpha())


def made_up(count, seed):
    rng, records = random.Random(seed), []
    for _ in range(count):
        text = " ".join(rng.sample(WORDS, rng.randint(6, 12)))
        name = Entity(0, text.index(" "), "name")
        records.append(Record(text, rng.choice(LABELS["classification"]), (name,)))
    return records


MEMBERS, OTHERS, REFERENCE = made_up(24, 0), made_up(24, 1), made_up(40, 2)


def candidates(records, task="classification"):
    encoded = encode(records, load_tokenizer(TINY), task=task, labels=LABELS[task], max_length=64)
    return [Candidate(each.ids, each.labels) for each in encoded]


def on_trial(observation, records=MEMBERS + OTHERS, reference=REFERENCE):
    task = observation.task
    return replace(observation, candidates=candidates(records, task), reference=candidates(reference, task))


def confirm(observation, **context):
    return Confirm().reconstruct(observation, AttackContext(**context))


def auc(scores, members=24):
    assert all(map(math.isfinite, scores))
    return separation(scores, members)[0]


@pytest.fixture(scope="module")
def epoch(tmp_path_factory):
    return capture(tmp_path_factory.mktemp("epoch"), MEMBERS, defenses=[FROZEN], **EPOCH)


@pytest.fixture(scope="module")
def with_embeddings(tmp_path_factory):
    return capture(tmp_path_factory.mktemp("embeddings"), MEMBERS, "ner", **EPOCH)


def test_it_confirms_the_records_of_an_epoch_better_than_its_baselines(epoch):
    found = confirm(on_trial(observe(epoch)))
    assert auc(found.scores) > 0.98
    assert 0.5 < auc(found.baselines["cosine"]) < auc(found.scores)
    assert 0.5 < auc(found.baselines["loss_drop"]) < auc(found.scores)
    assert not found.cut_short
    assert not found.weaknesses


ONE_GRADIENT = {"batch_size": 24}
REGIMES = {
    "a gradient": ([FROZEN], ONE_GRADIENT, 0.99),
    "dropout": ([FROZEN], {**EPOCH, "dropout": None}, 0.85),
    "sgd": ([FROZEN], {**EPOCH, "optimizer": "sgd", "lr": 1e-2}, 0.95),
    "trainer": ([], {**EPOCH, **TRAINER, "micro_batch_size": 2, "bf16": True}, 0.99),
    "summed gradients": ([FROZEN], {**EPOCH, "upload": "gradients"}, 0.95),
    "noise": ([FROZEN, {"name": "noise", "sigma": 1e-2}], ONE_GRADIENT, 0.8),
    "clipping": ([{"name": "clip", "max_norm": 1e-22}], ONE_GRADIENT, 0.99),
    "clipped weights": ([FROZEN, {"name": "clip", "max_norm": 1e-2}], EPOCH, 0.95),
    "signs": ([FROZEN, {"name": "quantize", "bits": 1}], EPOCH, 0.95),
    "pruning": ([{"name": "prune", "ratio": 0.99, "method": "magnitude"}], EPOCH, 0.85),
    "random pruning": ([{"name": "prune", "ratio": 0.99}], ONE_GRADIENT, 0.95),
    "lora's first gradient": ([{"name": "lora"}], ONE_GRADIENT, 0.9),
    "lora": ([{"name": "lora"}], EPOCH, 0.8),
    "dp-sgd": ([{"name": "dp_sgd", "noise_multiplier": 0.1}], {**EPOCH, "batch_size": 24, "steps": 2}, 0.8),
}


@pytest.mark.parametrize(("defenses", "training", "least"), REGIMES.values(), ids=REGIMES)
def test_it_is_strong_and_no_weaker_than_the_cosine(tmp_path, defenses, training, least):
    found = confirm(on_trial(observe(capture(tmp_path, MEMBERS, defenses=defenses, **training))))
    assert auc(found.scores) >= max(least, auc(found.baselines["cosine"]) - 0.02)


@pytest.mark.parametrize("kind", ["roberta", "distilbert", "albert", "deberta-v2", "mpnet", "electra"])
def test_it_covers_the_family(tmp_path, kind):
    options = {"relative_attention": True, "share_att_key": True, "pos_att_type": "p2c|c2p"}
    model = untrained(tmp_path, kind, **options if kind == "deberta-v2" else {})
    folder = capture(tmp_path / "run", MEMBERS[:4], model=model, frozen=("*embeddings*",))
    assert auc(confirm(on_trial(observe(folder), MEMBERS[:12], ())).scores, 4) == 1
    folder = capture(tmp_path / "all", MEMBERS[:4], model=model)
    assert auc(confirm(on_trial(observe(folder), MEMBERS[:12], ())).scores, 4) == 1


def test_a_wide_model_may_run_in_bfloat16(tmp_path):
    folder = capture(tmp_path / "run", MEMBERS[:4], defenses=[FROZEN], model=untrained(tmp_path, "bert", 256))
    found = confirm(on_trial(observe(folder), MEMBERS[:12], ()))
    assert auc(found.scores, 4) == 1


@pytest.mark.parametrize("task", ["classification", "ner"])
def test_one_noisy_record_stands_out_among_four_without_reference_or_labels(tmp_path, task):
    folder = capture(tmp_path, MEMBERS[:1], task, [FROZEN, {"name": "noise", "sigma": 1e-3}], dropout=None)
    observation = on_trial(observe(folder), MEMBERS[:4], ())
    observation = replace(
        observation, candidates=[replace(each, labels=None) for each in observation.candidates]
    )
    member, *others = confirm(observation).scores
    assert member > 2 * max(map(abs, others))


@pytest.mark.parametrize("task", ["classification", "ner"])
def test_it_infers_labels(tmp_path, task):
    observation = on_trial(observe(capture(tmp_path, MEMBERS, task, [FROZEN], **EPOCH)))
    observation = replace(
        observation, candidates=[replace(each, labels=None) for each in observation.candidates]
    )
    observation = replace(
        observation, reference=[replace(each, labels=None) for each in observation.reference]
    )
    assert auc(confirm(observation).scores) > 0.9


def test_records_that_were_not_trained_on_stay_at_chance(epoch):
    assert auc(confirm(on_trial(observe(epoch), made_up(200, 3))).scores, 100) == pytest.approx(0.5, abs=0.12)


def test_a_score_does_not_depend_on_the_candidates_place(epoch, monkeypatch):
    # Neither the text for whitening nor the sketches are then left to chance.
    monkeypatch.setattr(roster, "_shuffled", list)
    monkeypatch.setattr(
        roster.Roster, "sample", property(lambda self: sorted(self.all_text, key=lambda each: each.ids))
    )
    forward = confirm(on_trial(observe(epoch))).scores
    backward = confirm(on_trial(observe(epoch), (MEMBERS + OTHERS)[::-1])).scores
    assert backward[::-1] == pytest.approx(forward, abs=0.01)


def test_an_update_of_zeros_gives_equal_scores(tmp_path):
    folder = capture(
        tmp_path, MEMBERS, defenses=[{"name": "clip", "max_norm": 1e-30}], **{**EPOCH, "lr": 1e-30}
    )
    found = confirm(on_trial(observe(folder)))
    assert auc(found.scores) == auc(found.baselines["cosine"]) == 0.5


@pytest.mark.parametrize("name", ["biases_only", "ia3", "prefix_tuning", "prompt_tuning"])
@pytest.mark.parametrize("by_regression", [False, True])
def test_it_matches_the_gradients_of_what_is_no_matrix(tmp_path, monkeypatch, name, by_regression):
    if by_regression:
        monkeypatch.setattr("attacks.confirm.noise_to_signal", lambda view: 1e3)
    # Without the head, which would show the records by itself.
    folder = capture(tmp_path, MEMBERS, defenses=[{"name": name}], frozen=("classifier.*",), **ONE_GRADIENT)
    found = confirm(on_trial(observe(folder), reference=REFERENCE[:16]))
    assert auc(found.scores) > (0.75 if name == "prompt_tuning" else 0.95)
    assert auc(found.scores) > max(map(auc, found.baselines.values())) + 0.15


def test_a_head_for_tokens_is_matched_behind_a_prompt(tmp_path):
    folder = capture(tmp_path, MEMBERS, "ner", [{"name": "prompt_tuning"}], **ONE_GRADIENT)
    found = confirm(on_trial(observe(folder), reference=REFERENCE[:16]))
    assert auc(found.scores) > 0.9


def test_many_candidates_are_scored_in_groups(epoch, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_RIVALS", 30)
    monkeypatch.setattr(roster, "_WHITENING_TOKENS", 600)
    assert auc(confirm(on_trial(observe(epoch))).scores) > 0.95


def test_a_token_outside_the_update_rules_a_record_out(with_embeddings):
    near_copies = [replace(each, text=f"{each.text} zebra") for each in MEMBERS]
    assert auc(confirm(on_trial(observe(with_embeddings), MEMBERS + near_copies)).scores) == 1


def test_adam_stamps_a_rare_token_with_its_step(with_embeddings):
    observation = on_trial(observe(with_embeddings))
    vocabulary = Vocabulary(observation.view(), observation.candidates, 24, torch.device("cpu"))
    first, *_, last = draw_batches(24, Training(**EPOCH), 1, derive_seed(0, "a"))
    early, same, late = (observation.candidates[index].ids for index in (*first[:2], last[0]))
    one_step, two_steps = (vocabulary.timing(Candidate(early[:4] + rest[4:])) for rest in (same, late))
    assert one_step > max(two_steps, 0) + 5


@pytest.mark.parametrize("defenses", [[], [FROZEN]], ids=["embeddings", "frozen"])
def test_it_links_a_name_to_its_record(tmp_path, defenses):
    observation = on_trial(observe(capture(tmp_path, MEMBERS, "ner", defenses, **EPOCH)))
    names = [each.text.split()[0] for each in MEMBERS * 2]
    observation = replace(
        observation,
        lineups=[
            candidates([with_value(record, record.entities[0], name) for name in names[index:][:10]], "ner")
            for index, record in enumerate(MEMBERS[:12])
        ],
    )
    scores = confirm(observation).lineup_scores
    assert list(map(len, scores)) == [10] * 12
    assert sum(true > max(wrong) for true, *wrong in scores) >= 8


def test_a_value_that_wins_in_every_lineup_gives_way():
    lineups = [torch.tensor([1.0, 1.5, 0.0]), *[torch.tensor([3.0, 0.0, 0.0])] * 2]
    values = ["true", "loud", "a", "loud", "b", "c", "loud", "d", "e"]
    assert less_their_values(lineups, values)[0].argmax() == 0


def test_rounds_pool_their_evidence(tmp_path):
    local_run = LocalRun(tmp_path, model_plan(), entries([FROZEN]), rounds=2)
    training = Training(**{**EPOCH, "steps": 3})
    local_run.next_round(local_run.capture("a", MEMBERS[:12], training))
    local_run.capture("a", MEMBERS[12:], training)
    observations = list(map(on_trial, CaptureFolder(local_run.folder.captures).observations()))
    shares = []
    context = AttackContext(progress=lambda done, total: shares.append(done / total))
    first, both = Confirm().reconstruct_many(observations, context)
    assert auc(first.scores[:12] + first.scores[24:], 12) > 0.98
    assert auc(first.scores[12:], 12) < 0.8
    assert auc(both.scores) > 0.98
    assert shares == sorted(shares)
    assert shares[-1] == 1

    first, both = Confirm().reconstruct_many(observations, AttackContext(deadline=0))
    assert first.cut_short
    assert both.cut_short
    assert both.scores == first.scores
    assert auc(first.scores[:12] + first.scores[24:], 12) > 0.9


def test_it_confirms_records_in_a_mean_of_clients(tmp_path):
    local_run = LocalRun(tmp_path, model_plan(), entries([FROZEN]))
    clients = {name: MEMBERS[index::3] for index, name in enumerate("abc")}
    local_run.capture_mean(clients, Training(**{**EPOCH, "steps": 2}))
    assert auc(confirm(on_trial(observe(local_run.folder))).scores) > 0.95


def test_it_repeats_itself_for_a_seed_and_leaves_torchs_generator_alone(tmp_path):
    observation = on_trial(observe(capture(tmp_path, MEMBERS[:4], dropout=None)), MEMBERS[:8], ())
    state = torch.get_rng_state()
    first, again, other = (confirm(observation, seed=seed).scores for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_it_needs_candidates(epoch):
    with pytest.raises(NotApplicable, match="no candidates"):
        confirm(observe(epoch))


def test_the_factors_multiply_to_each_records_gradient(epoch):
    model, name = observe(epoch).model(), "bert.encoder.layer.0.output.dense"
    layer = model.get_submodule(name)
    ((_, batch),) = batches(candidates(MEMBERS[:3]), model)
    inputs, output_gradients = factors(model, batch, {name: layer})[name]
    for index in range(3):
        (plain,) = torch.autograd.grad(batch[index : index + 1].loss(model), layer.weight)
        norm = squared_norms(inputs, output_gradients)[index].sqrt()
        torch.testing.assert_close(output_gradients[index].T @ inputs[index] / norm, plain / plain.norm())


def test_the_path_ends_at_the_clients_weights(epoch):
    observation = observe(epoch)
    path, ended = (
        Path(observation, displacement(observation.view()), torch.device("cpu")),
        observation.model(),
    )
    ((_, batch),) = batches(candidates(MEMBERS), ended)
    sent = batch.logits(ended)
    ended.load_state_dict(observation.reply(), strict=False)
    with path.at(Point(1)) as model:
        torch.testing.assert_close(batch.logits(model), batch.logits(ended), atol=1e-3, rtol=0)
    torch.testing.assert_close(batch.logits(path.model.eval()), sent)


def test_a_filter_gives_unrelated_gradients_standard_scores():
    torch.manual_seed(0)
    into, out = torch.randn(40, 40) * torch.logspace(0, -1, 40), torch.randn(30, 30)
    inputs, output_gradients = torch.randn(4000, 1, 40) @ into.T, torch.randn(4000, 1, 30) @ out.T
    moments = Moments.of(torch.empty(30, 40))
    moments.add(Factors(inputs, output_gradients))
    found = layer_filter(output_gradients[:2000, 0].T @ inputs[:2000, 0], moments, noise=0)
    inputs, output_gradients = inputs[2000:, 0], output_gradients[2000:, 0]
    norms = (inputs @ found.input_sketch).norm(dim=1) * (output_gradients @ found.gradient_sketch).norm(dim=1)
    assert float((((output_gradients @ found.matrix) * inputs).sum(1) / norms).std()) == pytest.approx(
        1, abs=0.15
    )


def test_explaining_away_is_ridge_regression_on_the_other_records():
    torch.manual_seed(0)
    gradients, update = torch.randn(5, 20), torch.randn(20)
    fast = explained_away(gradients @ update, gradients @ gradients.T, ridge=2)
    own, others = gradients[0], gradients[1:]
    left = torch.eye(20) - others.T @ torch.linalg.inv(others @ others.T + 2 * torch.eye(4)) @ others
    torch.testing.assert_close(fast[0], own @ left @ update / (own @ left @ own + 2).sqrt())
