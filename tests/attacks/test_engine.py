"""The fast engine against plain double backward."""

from dataclasses import replace

import pytest
import torch

from attacks._engine import distance, engine, matmul, target
from attacks._engine.baseline import Baseline
from attacks._engine.engine import Engine
from attacks._engine.guess import Guess
from attacks._engine.low_rank import LowRank, factorise
from attacks._engine.target_stack import TargetStack
from attacks.dlg import Dlg
from attacks.lamp import Lamp
from attacks.tag import Tag
from fedsim import AttackContext
from fedsim.store.truth import read_truth
from tests.helpers import RECORDS, capture, observe

ATTACKS = {"l2": Dlg(), "tag": Tag(), "layered tag": Tag(l1_by_layer=True), "cosine": Lamp()}
SETTINGS = {
    "classification": {},
    "ner": {"task": "ner"},
    "multilabel": {"task": "multilabel"},
    "lora": {"defenses": [{"name": "lora", "train_embeddings": True}], "task": "ner"},
    "frozen": {"defenses": ["freeze_embeddings"]},
    "pruned": {"defenses": ["prune"]},
    "clipped": {"defenses": [{"name": "clip", "max_norm": 0.01}]},
    "clipped and pruned": {"defenses": ["clip", "prune"], "task": "ner"},
    "signs": {"defenses": [{"name": "quantize", "bits": 1}]},
    "noisy": {"defenses": ["noise"]},
    "dp": {"defenses": [{"name": "dp_sgd", "noise_multiplier": 1e-4}]},
    "dropout": {"dropout": None, "task": "ner"},
}
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(setting):
        if setting not in made:
            made[setting] = capture(tmp_path_factory.mktemp("run"), RECORDS[:2], **SETTINGS[setting])
        return made[setting]

    return folder


def set_up(folder, attack, device="cpu", count=3):
    observation = observe(folder)
    observation = replace(observation, lengths=[7, 11])
    models = [observation.model().to(device) for _ in range(2)]
    for model in models:
        # As after some training: in round 1 LoRA's B is zero, and A would go unchecked.
        for name, tensor in model.named_parameters():
            if "lora_B" in name:
                tensor.data.copy_(
                    0.02 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
                )
    fast, plain = Engine(models[0]), Baseline(models[1], None)
    (case,) = attack.read([observation], fast, AttackContext(device=torch.device(device)))
    generator = torch.Generator().manual_seed(0)
    guess = case.random_guesses(count, generator, norm=1.0)
    masks = 0.5 + torch.rand(guess.masks.shape, generator=generator).to(device) / 2
    return fast, plain, [case.problem] * count, guess._replace(masks=masks)


def assert_agree(fast, plain, problems, guess):
    (values, grads), (expected, expected_grads) = (
        fast.value_and_grad(problems, guess),
        plain.value_and_grad(problems, guess),
    )
    torch.testing.assert_close(values, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(fast.distances(problems, guess), expected, rtol=1e-4, atol=0)
    assert expected_grads.embeddings.norm() > 0
    for grad, wanted in zip(grads, expected_grads, strict=True):
        assert (grad - wanted).norm() <= 1e-4 * wanted.norm() + 1e-6 * expected_grads.embeddings.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", ATTACKS)
@pytest.mark.parametrize("setting", SETTINGS)
def test_distance_and_gradients_equal_double_backward(folders, setting, loss, device):
    assert_agree(*set_up(folders(setting), ATTACKS[loss], device))


@pytest.mark.parametrize("builds", [False, True])
@pytest.mark.parametrize("loss", ["l2", "cosine"])
def test_both_paths_agree_with_packed_matrices(folders, monkeypatch, loss, builds):
    monkeypatch.setattr(matmul, "_SMALLEST_FOR_ONEDNN", 0)
    monkeypatch.setattr(distance, "builds_gradient", lambda *_: builds)
    assert_agree(*set_up(folders("clipped"), ATTACKS[loss], count=1))


@pytest.mark.parametrize("setting", ["classification", "clipped and pruned"])
def test_l1_on_a_few_rows_at_a_time_equals_double_backward(folders, monkeypatch, setting):
    monkeypatch.setitem(distance._ENTRIES_IN_CACHE, "cpu", 7000)
    assert_agree(*set_up(folders(setting), ATTACKS["layered tag"], count=1))


def test_the_path_is_chosen_by_size_and_loss(folders):
    name = "bert.encoder.layer.0.output.dense.weight"
    smooth, absolute = (set_up(folders("ner"), ATTACKS[loss])[2][0].target for loss in ("l2", "tag"))
    assert not distance.builds_gradient(smooth, name, tokens=12)
    assert distance.builds_gradient(smooth, name, tokens=500)
    assert distance.builds_gradient(absolute, name, tokens=12)


def test_guesses_at_different_captures_share_a_pass(folders):
    fast, plain, problems, guess = set_up(folders("classification"), Lamp())
    other = set_up(folders("pruned"), Lamp())[2][0]
    assert_agree(fast, plain, [problems[0], other, other], guess)


@pytest.mark.parametrize("ranks", ["low", "full"])
@pytest.mark.parametrize("loss", ATTACKS)
def test_short_captures_become_one_stacked_target(folders, tmp_path, monkeypatch, loss, ranks):
    if ranks == "full":
        monkeypatch.setattr(target, "factorise", lambda matrix: None)
    fast, plain, problems, guess = set_up(folders("classification"), ATTACKS[loss])
    folder = capture(tmp_path / "a", RECORDS[2:3])
    mine, other = (set_up(each, ATTACKS[loss])[2][0] for each in (capture(tmp_path / "b"), folder))
    assert TargetStack.can_hold([mine.target, other.target])
    problems = [replace(problems[0], target=each.target) for each in (mine, other, other)]
    assert_agree(fast, plain, problems, guess)


@pytest.mark.parametrize("record", [0, 1])
@pytest.mark.parametrize("loss", ["l2", "cosine"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_variants_of_one_record_score_as_their_whole_batches_do(folders, setting, loss, record):
    fast, plain, problems, guess = set_up(folders(setting), ATTACKS[loss])
    first = guess.rows(slice(0, 1))
    batches = first.repeated(guess.size)._replace(embeddings=first.embeddings.repeat(guess.size, 1, 1, 1))
    batches.embeddings[:, record] = guess.embeddings[:, record]
    problem, narrow, place = fast.narrowed(problems[0], first, record)
    if setting in ("classification", "ner", "lora", "dropout", "noisy"):
        assert narrow.embeddings.shape[1] == 1
    variants = narrow.repeated(guess.size)._replace(embeddings=narrow.embeddings.repeat(guess.size, 1, 1, 1))
    variants.embeddings[:, place] = guess.embeddings[:, record]
    expected = plain.distances(problems, batches)
    assert len(set(expected.tolist())) == guess.size
    torch.testing.assert_close(fast.distances([problem] * guess.size, variants), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("loss", ["l2", "tag", "cosine"])
@pytest.mark.parametrize(
    "setting", ["classification", "ner", "multilabel", "lora", "pruned", "clipped and pruned"]
)
def test_the_true_batch_is_at_no_distance(folders, setting, loss):
    assert_only_the_truth_fits(folders(setting), loss)


def assert_only_the_truth_fits(folder, loss, tolerance=1e-5, margin=1e-3):
    observation, records = observe(folder), read_truth(folder, ["a"], 1).records
    observation = replace(
        observation, lengths=[len(each.ids) for each in records], labels=[each.labels for each in records]
    )
    matcher = Engine(observation.model())
    (case,) = ATTACKS[loss].read([observation], matcher, AttackContext())
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.ids) for each in records], batch_first=True)
    wrong = ids.clone()
    wrong[0, [1, 2]] = ids[0, [2, 1]]
    guesses = Guess.stack(
        [case.blank._replace(embeddings=case.decoder.table[each][None]) for each in (ids, wrong)]
    )
    right, swapped = matcher.distances([case.problem] * 2, guesses) / case.problem.target.full_distance
    assert abs(right) < tolerance
    assert swapped > margin


def test_a_stack_is_halved_when_memory_runs_out(folders, monkeypatch):
    fast, plain, problems, guess = set_up(folders("ner"), Lamp(), count=5)
    measure, sizes = engine.Engine._measure, []

    def small_machine(self, problems, guess, with_grad):
        sizes.append(guess.size)
        if guess.size > 2:
            raise torch.OutOfMemoryError
        return measure(self, problems, guess, with_grad)

    monkeypatch.setattr(engine.Engine, "_measure", small_machine)
    assert_agree(fast, plain, problems, guess)
    assert sizes[:4] == [5, 2, 2, 1]


@pytest.mark.parametrize("shape", [(200, 600), (600, 200)])
def test_a_gradient_of_few_tokens_is_held_as_factors(shape):
    generator = torch.Generator().manual_seed(0)
    left, right, noise = (
        torch.randn(*size, generator=generator) for size in ((shape[0], 20), (20, shape[1]), shape)
    )
    matrix = left * torch.logspace(0, -4, 20) @ right
    factors = factorise(matrix)
    torch.testing.assert_close(
        factors.times(torch.eye(shape[0]), transposed=False), matrix, atol=1e-4, rtol=0
    )
    torch.testing.assert_close(
        factors.times(torch.eye(shape[1]), transposed=True), matrix.T, atol=1e-4, rtol=0
    )
    assert factorise(matrix + 1e-4 * noise) is None


def test_factors_serve_smooth_losses_only(folders):
    name = "bert.encoder.layer.0.output.dense.weight"
    smooth, absolute = (set_up(folders("ner"), ATTACKS[loss])[2][0].target for loss in ("l2", "tag"))
    assert isinstance(smooth.matrices[name], LowRank)
    assert not isinstance(absolute.matrices[name], LowRank)
