"""Running sums and the fellow client's view, against the whole captures of every round."""

import pytest
import torch

from fedsim import InputError
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.whole_training import Fellow, FellowSums, ServerSums
from fedsim.store.attendance import rounds_sent, truths_behind
from fedsim.store.truth import read_truth
from tests.grid import serve
from tests.strategies.test_dropouts import CLIENTS

WORDS = "bert.embeddings.word_embeddings.weight"
SMALL = {"split": [1, 0, 0], "defenses": ["freeze_embeddings"]}
ADAMW = {"upload": "weights", "training": {"optimizer": "adamw", "lr": 1e-3, "steps": 2}}


def seen(folder, observer=None, client="a"):
    observations = CaptureFolder(folder.captures, observer=observer).observations()
    return [each for each in observations if client in each.contributors]


def mean_of(observations):
    updates = [each.update() for each in observations]
    return {name: torch.stack([each[name] for each in updates]).mean(0) for name in updates[0]}


def used_rows(observation):
    return set(observation.view().update[WORDS].any(1).nonzero()[:, 0].tolist())


def tokens(folder, clients, rounds):
    truths = (read_truth(folder, clients, number) for number in rounds)
    return {token for truth in truths for record in truth.records for token in record.ids}


@pytest.mark.parametrize(
    "job", [{}, ADAMW, {"server": {"clients_per_round": 1}}], ids=["gradients", "weights", "sampled"]
)
def test_the_sums_are_the_means_of_the_rounds_whether_or_not_those_are_captured(tmp_path, monkeypatch, job):
    job = {**SMALL, **job, "rounds": 6, "defenses": ["lora"]}
    whole = serve(tmp_path / "all", monkeypatch, capture={"rounds": "all"}, **job)
    default = serve(tmp_path / "first", monkeypatch, **job)
    captured = {each.round: each for each in seen(whole)}
    assert [each.round for each in seen(default)] == [min(captured)]
    for folder in (whole, default):
        stretches = seen(folder, ServerSums())
        assert [number for each in stretches for number in each.rounds] == list(captured)
        assert rounds_sent(folder)["a"] == list(captured)
        for stretch in stretches:
            plain = mean_of(captured[number] for number in stretch.rounds)
            torch.testing.assert_close(stretch.update(), plain, atol=1e-7, rtol=1e-4)
        ((truth,),) = truths_behind(folder, ["a"], list(captured), summed=True)
        trained = {record.id for number in captured for record in read_truth(whole, ["a"], number).records}
        assert sorted(record.id for record in truth.records) == sorted(trained)
        assert truth.others
        assert trained.isdisjoint(record.id for record in truth.others)
    if "server" not in job:
        for stretch in stretches:
            torch.testing.assert_close(stretch.weights(), captured[stretch.rounds[0]].weights())


def test_the_files_do_not_grow_with_the_rounds_and_the_stretches_stay_alike(tmp_path, monkeypatch):
    job = {"clients": {"a": "builtin:medical"}, "split": [1, 0, 0], "defenses": ["lora"], "batch_size": 1}
    short, long = (serve(tmp_path / str(rounds), monkeypatch, rounds=rounds, **job) for rounds in (6, 24))
    assert len(list(short.captures.rglob("*"))) == len(list(long.captures.rglob("*")))
    lengths = [len(each.rounds) for each in seen(long, ServerSums())]
    assert sum(lengths) == 24
    assert sorted(lengths)[1] >= 6


def test_noise_averages_out_of_a_sum(tmp_path, monkeypatch):
    defenses = ["freeze_embeddings", {"name": "noise", "sigma": 5}]
    folder = serve(tmp_path, monkeypatch, rounds=7, split=[1, 0, 0], defenses=defenses)
    for stretch in seen(folder, ServerSums()):
        view, name = stretch.view(), "bert.encoder.layer.0.output.dense.weight"
        expected = pytest.approx(5 / len(stretch.rounds) ** 0.5, rel=0.02)
        assert (view.noise[name], float(view.update[name].std())) == (expected, expected)


def test_weight_decay_marks_no_token_in_a_sum_and_a_fellow_takes_out_its_own(tmp_path, monkeypatch):
    job = {**ADAMW, "clients": CLIENTS, "rounds": 4, "split": [1, 0, 0], "capture": {"rounds": "all"}}
    folder = serve(tmp_path, monkeypatch, **job)
    examples = {name: seen(folder, client=name)[0] for name in CLIENTS}
    for stretch in seen(folder, ServerSums()):
        assert used_rows(stretch) == tokens(folder, ["a"], stretch.rounds)
    for change in (*seen(folder, Fellow()), *seen(folder, FellowSums())):
        rounds = change.rounds or [change.round]
        # Whichever of the two is the fellow, the other is left.
        assert used_rows(change) in [tokens(folder, ["a", other], rounds) for other in set(examples) - {"a"}]
        assert not change._capture.weaknesses


@pytest.mark.parametrize(
    "job", [ADAMW, {"server": {"optimizer": "sgd", "lr": 0.1}}], ids=["fedavg", "fedsgd"]
)
def test_of_two_clients_each_sees_the_others_update(tmp_path, monkeypatch, job):
    folder = serve(tmp_path, monkeypatch, rounds=4, **SMALL, **job)
    pairs = zip(
        (*seen(folder, Fellow()), *seen(folder, FellowSums())),
        (*seen(folder), *seen(folder, ServerSums())),
        strict=True,
    )
    for fellows, servers in pairs:
        assert (fellows.observer, fellows.rounds) == ("client", servers.rounds)
        torch.testing.assert_close(fellows.update(), servers.update(), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("job", "weakness"),
    [({}, "server optimizer"), ({"defenses": ["freeze_embeddings", "secure_aggregation"]}, "own share")],
)
def test_a_fellow_that_cannot_be_played_in_full_says_so(tmp_path, monkeypatch, job, weakness):
    (change,) = seen(serve(tmp_path, monkeypatch, **{**SMALL, **job}), FellowSums())
    assert weakness in change._capture.weaknesses[0]


def test_a_fellow_faces_central_noise_and_the_server_does_not(tmp_path, monkeypatch):
    folder = serve(
        tmp_path,
        monkeypatch,
        **{**SMALL, "defenses": ["freeze_embeddings", "flwr.clientapp.mod:fixedclipping_mod"]},
        upload="weights",
        server={"central_dp": {"clipping_norm": 0.5, "noise_multiplier": 1}},
    )
    (change,), name = seen(folder, Fellow()), "bert.encoder.layer.0.output.dense.weight"
    # The mean of two has noise of 0.25, and the other client is half of it.
    assert change._capture.rounding == pytest.approx(0.5)
    assert float(change.update()[name].std()) == pytest.approx(0.5, rel=0.02)
    assert not change._capture.weaknesses
    assert float(seen(folder)[0].update()[name].std()) < 0.01


@pytest.mark.parametrize("which", ["first", "last"])
def test_each_client_is_captured_once_whenever_it_takes_part(tmp_path, monkeypatch, which):
    server = {"clients_per_round": 1}
    job = {"clients": CLIENTS, "defenses": ["lora"], "split": [1, 0, 0], "server": server, "rounds": 8}
    folder = serve(tmp_path, monkeypatch, capture={"rounds": which}, **job)
    sent = rounds_sent(folder)
    assert len(sent) == 3
    for name, rounds in sent.items():
        (captured,) = seen(folder, client=name)
        assert captured.round == rounds[0 if which == "first" else -1]
        assert read_truth(folder, [name], captured.round)


def test_a_sum_from_another_run_is_refused(tmp_path, monkeypatch):
    ours, theirs = (serve(tmp_path / name, monkeypatch, rounds=2, defenses=["lora"]) for name in "12")
    file = next((theirs.captures / "sums").glob("mean-*"))
    file.replace(ours.captures / "sums" / file.name)
    with pytest.raises(InputError, match="from another run"):
        seen(ours, ServerSums())


def test_sampling_that_weakens_a_sum_is_named(tmp_path, monkeypatch):
    job = {"clients": CLIENTS, "split": [1, 0, 0], "server": {"clients_per_round": 2}, "upload": "weights"}
    masked = serve(tmp_path / "masked", monkeypatch, **job, rounds=3, defenses=["lora", "secure_aggregation"])
    assert "different clients" in seen(masked, ServerSums())[0]._capture.weaknesses[0]
    plain = serve(tmp_path / "plain", monkeypatch, **job, rounds=8, defenses=["lora"])
    assert any("round to round" in str(each._capture.weaknesses) for each in seen(plain, FellowSums()))
