"""confirm on the sums of a whole training, under noise, and after a kill."""

from dataclasses import replace

import pytest
import torch

from attacks.confirm import Confirm, regression, trial
from attacks.confirm.regression import posterior
from attacks.confirm.updates import Updates
from fedsim import AttackContext, Batch
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.whole_training import ServerSums
from fedsim.store.attendance import truths_behind
from tests.attacks.test_confirm import EPOCH, FROZEN, MEMBERS, OTHERS, auc, candidates, confirm, on_trial
from tests.grid import run_job, serve
from tests.helpers import capture, observe, write_records

ADAMW = {"upload": "weights", "training": {"optimizer": "adamw", "lr": 1e-4, "steps": 2}, "batch_size": 2}


def whole_training(path, monkeypatch, **job):
    clients = {"a": write_records(path / "a.jsonl", MEMBERS)}
    folder = serve(
        path, monkeypatch, clients=clients, task="classification", split=[1, 0, 0], max_length=64, **job
    )
    return folder, list(map(on_trial, CaptureFolder(folder.captures, observer=ServerSums()).observations()))


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append(1) or original(*given, **more))
    return calls


def scores(stretches, **context):
    return Confirm().reconstruct_many(stretches, AttackContext(**context))[-1].scores


@pytest.mark.parametrize("defenses", [[FROZEN], [], ["lora"]], ids=["frozen", "all", "lora"])
def test_it_finds_the_records_of_every_stretch_with_one_pass_each(tmp_path, monkeypatch, defenses):
    folder, stretches = whole_training(tmp_path, monkeypatch, **ADAMW, rounds=6, defenses=defenses)
    ((truth,),) = truths_behind(folder, ["a"], range(1, 7), summed=True)
    assert len(truth.records) == len(MEMBERS)
    passes = counted(monkeypatch, trial._Trial, "match")
    assert auc(scores(stretches)) > 0.95
    assert len(passes) == len(stretches) == 3


def test_a_stretchs_path_ends_where_the_next_starts(tmp_path, monkeypatch):
    _, stretches = whole_training(tmp_path, monkeypatch, **ADAMW, rounds=9, defenses=[FROZEN])
    *early, last = Updates(stretches).each()
    for update, following in zip(early, stretches[1:], strict=True):
        ended = {
            name: tensor + update.displacement[name] for name, tensor in update.observation.weights().items()
        }
        torch.testing.assert_close(ended, following.weights(), atol=1e-5, rtol=0)
    whole = {
        name: tensor * len(last.observation.rounds) for name, tensor in last.observation.update().items()
    }
    torch.testing.assert_close(last.displacement, whole, atol=1e-5, rtol=0)


def test_noise_averages_out_of_all_rounds_in_one_pass_unless_the_weights_moved(tmp_path, monkeypatch):
    noise = {"name": "noise", "sigma": 0.25}
    job = {"batch_size": 24, "rounds": 9, "server": {"lr": 1e-5}, "defenses": [noise]}
    folder, stretches = whole_training(tmp_path, monkeypatch, **job)
    passes = counted(monkeypatch, regression, "_products")
    of_all = auc(scores(stretches))
    assert len(passes) == 1
    assert of_all > 0.1 + auc(confirm(on_trial(observe(folder))).scores)
    monkeypatch.setattr(regression, "_ALIKE", 1)
    passes.clear()
    assert auc(scores(stretches)) == pytest.approx(of_all, abs=0.02)
    assert len(passes) == 3


def test_the_sketches_keep_the_products_of_the_whole_gradients(tmp_path):
    observation = on_trial(observe(capture(tmp_path, MEMBERS, defenses=[{"name": "noise", "sigma": 0.5}])))
    (update,), model = Updates([observation]).each(), observation.model()
    matrices = {name: tensor for name, tensor in model.named_parameters() if tensor.dim() == 2}
    records = candidates(MEMBERS[:3] + OTHERS[:3])
    losses = (Batch.of([record], model).loss(model) for record in records)
    whole = torch.stack(
        [
            torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(matrices.values()))])
            for loss in losses
        ]
    )
    target = torch.cat([update.view.update[name].flatten() for name in matrices])
    along, sketches = regression._Folding(update, update.path(torch.device("cpu"))).of(records)
    for fast, plain in ((along, whole @ target), (sketches @ sketches.T, whole @ whole.T)):
        assert (fast * 0.5**2 - plain).norm() < 0.05 * plain.norm()


@pytest.mark.parametrize("scale", [0.1, 10])
def test_the_regression_does_as_well_as_one_that_is_told_the_scale(scale):
    torch.manual_seed(0)
    shared = torch.randn(200, 5).double() @ torch.randn(5, 2000).double()
    gradients = (torch.randn(200, 2000) + shared) / 2000**0.5 * 1.5 / scale
    along, kernel = gradients @ (scale * gradients[:100].sum(0) + torch.randn(2000)), gradients @ gradients.T
    told = torch.linalg.solve(kernel + 4 / scale**2 * torch.eye(200), along - scale / 2 * kernel.sum(1))
    assert auc(posterior(along, kernel, 200), 100) > max(auc(told, 100) - 0.01, auc(along, 100) + 0.1)


def test_it_goes_on_where_it_was_killed_and_only_for_the_same_candidates(tmp_path, monkeypatch):
    observation = on_trial(
        observe(capture(tmp_path / "run", MEMBERS, **{**EPOCH, "dropout": None, "lr": 1e-3}))
    )
    passes, kept = counted(monkeypatch, trial._Trial, "match"), tmp_path / "checkpoints"
    whole = confirm(observation).scores
    needed = len(passes)

    def kill(done, total):
        if len(passes) == 2:
            raise KeyboardInterrupt

    def killed():
        passes.clear()
        with pytest.raises(KeyboardInterrupt):
            confirm(observation, checkpoints=kept, progress=kill)
        passes.clear()

    killed()
    assert confirm(observation, checkpoints=kept).scores == whole
    assert len(passes) == needed - 2 > 0
    assert not kept.exists()
    killed()
    confirm(replace(observation, candidates=observation.candidates[::-1]), checkpoints=kept)
    assert len(passes) == needed


def test_several_rounds_are_also_scored_at_their_earliest_point(tmp_path):
    training = {"optimizer": "adamw", "lr": 1e-3, "steps": 2}
    job = {"clients": {"a": "builtin:medical"}, "upload": "weights", "training": training, "max_length": 12}
    found = run_job(
        tmp_path / "run", **job, rounds=2, attacks=["confirm"], observers=["server"], control=False
    )
    one_round, summed = (row["membership"]["baselines"] for row in found["attacks"])
    assert "early" not in one_round
    assert summed["early"]["auc"] > 0.6
