"""What a membership attack is given, and what becomes of its scores."""

import json
import shutil

import pytest

from fedsim import InputError, MembershipAttack, Reconstruction, check_attack
from fedsim.attack.candidates import draw_grant
from fedsim.base.errors import GateTripped
from fedsim.config.schema import DEFAULT_ATTACKS
from fedsim.decision.gate import Gate
from fedsim.store.folder import RunFolder
from fedsim.store.results import Results
from fedsim.store.truth import Truth
from tests.experiments.running import command
from tests.grid import run_job
from tests.helpers import RECORDS, attack, capture

EPOCH = {
    "clients": {"a": "builtin:medical"},
    "server": {"strategy": "fedavg"},
    "training": {"optimizer": "adamw", "lr": 5e-5, "epochs": 1},
    "batch_size": 16,
    "dropout": True,
    "attacks": ["token_set", DEFAULT_ATTACKS[-1]],
    "observers": ["server"],
}


@pytest.fixture(scope="module")
def epoch(tmp_path_factory):
    path = tmp_path_factory.mktemp("epoch") / "run"
    run_job(path, **EPOCH)
    return RunFolder(path)


def test_a_local_epoch_confirms_its_records(epoch):
    found = Results.load(epoch.results)
    (only,), own = found.verdicts, found.attacks[-1].membership
    assert (only.verdict, only.leak, only.findings["membership"].verdict) == ("leaks", "tokens", "leaks")
    assert found.attacks[-1].method.knowledge == ["candidates"]
    assert own.auc_interval[0] > max(each.auc for each in own.baselines.values())
    assert not own.unlike
    assert found.attacks[-1].leak == "membership"
    with pytest.raises(GateTripped):
        Gate.parse(["rougeL=5"], False).apply(found)


def test_the_same_epoch_under_lora_and_dp_sgd_passes_the_gate(tmp_path):
    # Epsilon 8 leaves a faint signal, which shows under some seeds.
    run_job(
        tmp_path / "run", **EPOCH, defenses=["lora", {"name": "dp_sgd", "target_epsilon": 8}], private_seed=2
    )
    found = Results.load(tmp_path / "run/results.json")
    membership = found.verdicts[0].findings["membership"]
    assert (found.verdicts[0].verdict, membership.control.verdict) == ("within limit", "leaks")
    assert found.attacks[-1].outcome.noise_share > 0.9
    Gate.parse(["rougeL=5", "auc=0.7"], False).apply(found)


def test_lora_without_noise_is_never_cleared(tmp_path):
    weak = [
        attack(capture(tmp_path / str(len(each)), defenses=each), "confirm")["weaknesses"]
        for each in (["lora"], ["lora", {"name": "noise", "sigma": 10}])
    ]
    assert weak == [["adapters that no noise hides"], []]


def test_a_grant_is_disjoint_and_its_order_tells_nothing(epoch):
    truth = Truth.load(epoch.truth("a", 1))
    grant, trained = draw_grant([[truth]], 64, per_token=True), {tuple(each.ids) for each in truth.records}
    candidates, reference = ([tuple(each.ids) for each in own] for own in (grant.candidates, grant.reference))
    is_member = [ids in trained for ids in candidates]
    assert len(set(candidates)) == len(candidates)
    assert sum(is_member) > 0.7 * len(trained)
    assert sum(is_member[: len(candidates) // 2]) == pytest.approx(sum(is_member) / 2, abs=20)
    assert reference
    assert set(reference).isdisjoint({*trained, *candidates})
    places, tokens = [], {token for ids in trained for token in ids}
    for _, lineup in grant.lineups:
        (place,) = (place for place, each in enumerate(lineup) if tuple(each.ids) in trained)
        places.append(place)
        assert tuple(lineup[place].ids) not in candidates
        assert len({(*each.ids[: each.span[0]], None, *each.ids[each.span[1] :]) for each in lineup}) == 1
        assert all(tokens.issuperset(each.ids) and len(each.labels) == len(each.ids) for each in lineup)
    assert len(set(places)) > 4
    # Every record was cut to 24 tokens, where the true value would be among the longest that fit.
    assert not draw_grant([[truth]], 24, per_token=True).lineups


@pytest.mark.parametrize("labels", [None, [each.label for each in RECORDS], ["w", "x", "y", "z"]])
def test_captures_alone_give_a_score_for_each_line_of_a_file(tmp_path, labels):
    folder = capture(tmp_path / "run", RECORDS[2:3])
    attack(folder, "confirm")
    shutil.rmtree(folder.path / "truth")
    rows = [
        {"text": each.text, **({"label": labels[place]} if labels else {})}
        for place, each in enumerate(RECORDS)
    ]
    (tmp_path / "reference.txt").write_text("the jury was sworn in\nher blood pressure is high\n")
    options = ["--attack", "confirm", "--set", "candidates=mine.jsonl", "--set", "reference=reference.txt"]
    for listed, member in ((rows, 2), (rows[::-1], 1)):
        (tmp_path / "mine.jsonl").write_text("".join(json.dumps(row) + "\n" for row in listed))
        done = command(tmp_path, "fedsim", "attack", "run", *options)
        assert done.returncode == 0, done.stderr
        scores = json.loads((folder.reconstructions / "confirm/a-r1.json").read_text())["scores"]
        assert (len(scores), scores.index(max(scores))) == (4, member)
    assert ("inferred from" in " ".join(done.stdout.split())) == (labels == ["w", "x", "y", "z"])


def test_without_candidates_it_says_how_to_get_some(tmp_path):
    folder = capture(tmp_path, RECORDS)
    row = attack(folder, "confirm")
    assert row["status"] == "not_applicable"
    assert "split" in row["reason"]
    shutil.rmtree(tmp_path / "truth")
    with pytest.raises(InputError, match="candidates=FILE"):
        attack(folder, "confirm")


def test_a_plug_in_gives_one_finite_score_a_candidate():
    class Length(MembershipAttack):
        extra: int = 0
        factor: str = "1"

        def reconstruct(self, observation, context):
            scores = [len(each.ids) * float(self.factor) for each in observation.candidates]
            return Reconstruction(scores=scores + [0] * self.extra)

    check_attack(Length())
    with pytest.raises(AssertionError, match="5 scores for 4 candidates"):
        check_attack(Length(extra=1))
    with pytest.raises(AssertionError, match="not a finite number"):
        check_attack(Length(factor="nan"))
