import gc
import json

import pytest
import torch

from attacks.token_set import TokenSet
from fedsim import Attack, InputError, Reconstruction, RunError, check_attack
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.observer import Server
from fedsim.attack.pipeline import AttackRun
from fedsim.base.progress import untracked
from fedsim.config.schema import PluginEntry
from fedsim.store.results import Results
from fedsim.workflow.audit import AttackSettings, attack_stored
from tests.grid import run_job
from tests.helpers import attack, capture, observe

PLUGINS = """
import mmap
import weakref
from pathlib import Path
from fedsim import Attack, Defense, Reconstruction

Path(__file__).with_name("ran").touch()

class Crashes(Attack):
    def reconstruct(self, observation, context):
        raise ZeroDivisionError("on purpose")

class Echo(Attack):
    def reconstruct(self, observation, context):
        return Reconstruction(texts=[f"\\x1b[2J[red]{observation.labels} {observation.lengths}"])

class Hoards(Attack):
    def reconstruct(self, observation, context):
        model = observation.model()
        # New pages, since an old process may find room in its heap and not grow at all.
        model.kept = [model, mmap.mmap(-1, 400 << 20)]
        for _ in range(400):
            model.kept[1].write(bytes(1 << 20))
        weakref.finalize(model, Path(__file__).with_name("freed").touch)
        return Reconstruction(texts=["a"])

class Flip(Defense):
    def protect(self, update, generator):
        return {name: -tensor for name, tensor in update.items()}

class Misspelt(Defense):
    def protects(self, update, generator):
        return update

class Fickle(Attack):
    def reconstruct(self, observation, context):
        return Reconstruction(texts=[Path(__file__).with_name("answer").read_text()])

class TooLarge(Attack):
    def reconstruct(self, observation, context):
        import torch
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB")

class HonestFlip(Flip):
    def allow_for(self, view):
        return view.replace(update=self.protect(view.update, None))
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    return f"{tmp_path}/plugins.py"


def test_a_crash_is_stored_as_failed_and_fails_the_command(tmp_path, plugins):
    folder = capture(tmp_path / "run")
    with pytest.raises(RunError, match="'Crashes' failed on a, round 1: ZeroDivisionError"):
        attack_stored(folder.path, [PluginEntry(name=f"{plugins}:Crashes")], AttackSettings(), False)
    results = json.loads(folder.results.read_text())
    (row,) = results["attacks"]
    assert results["status"] == "failed"
    assert (row["status"], row["rougeL"], row["token_recovery"]) == ("failed", None, None)


def test_an_attack_that_runs_out_of_memory_says_what_to_lower(tmp_path, plugins):
    row = attack(capture(tmp_path / "run"), f"{plugins}:TooLarge")
    assert (row["status"], row["rougeL"]) == ("failed", None)
    assert "Lower batch_size or max_length" in row["reason"]


def test_an_attack_leaves_no_model_in_memory(tmp_path, plugins):
    folder = capture(tmp_path / "run")
    gc.disable()
    try:
        assert attack(folder, f"{plugins}:Hoards")["status"] == "ok"
        assert (tmp_path / "freed").exists()
    finally:
        gc.enable()


def test_knowledge_is_granted_only_by_name(tmp_path, plugins):
    folder = capture(tmp_path / "run")
    rows = [attack(folder, f"{plugins}:Echo", knowledge=granted) for granted in ([], ["labels"], ["lengths"])]
    assert [row["texts"][0].partition("]")[2] for row in rows] == ["None None", "[[1]] None", "None [7]"]
    assert [row["id"] for row in rows] == ["Echo", "Echo-2", "Echo-3"]


def test_recovered_text_stays_text_in_the_terminal(tmp_path, plugins, capsys):
    folder = capture(tmp_path / "run")
    folder.truth("a", 1).unlink()
    attack_stored(folder.path, [PluginEntry(name=f"{plugins}:Echo")], AttackSettings(), False, show_text=True)
    assert r"\x1b[2J[red]None" in capsys.readouterr().out


def test_private_text_stays_out_of_a_log(tmp_path, capsys):
    attack_stored(capture(tmp_path).path, [PluginEntry(name="untangle")], AttackSettings(), False)
    shown = "".join(capsys.readouterr())
    assert "1 of 1 records read" in shown
    assert "--show-text" in shown
    assert "asthma" not in shown


def test_flipping_signs_cannot_pass_for_protection(tmp_path, plugins):
    options = {"steps": 100, "init_draws": 5, "move_candidates": 0, "knowledge": ["labels"]}
    options["leaked_tokens_only"] = False
    silent, honest = (
        attack(capture(tmp_path / name, defenses=[f"{plugins}:{name}"]), "lamp", **options)
        for name in ("Flip", "HonestFlip")
    )
    assert silent["adaptive"] is False
    assert silent["not_allowed_for"] == ["Flip"]
    assert honest["adaptive"] is True
    assert honest["rouge1"] > silent["rouge1"]


def test_a_file_named_in_a_capture_is_not_run_unasked(tmp_path, plugins):
    folder = capture(tmp_path / "run")
    path = folder.captures / "a-r1.json"
    path.write_text(
        json.dumps({**json.loads(path.read_text()), "defenses": [{"name": f"{plugins}:HonestFlip"}]})
    )
    for load_code in (False, True):
        results = attack_stored(
            folder.path, [PluginEntry(name="token_set")], AttackSettings(), load_code
        ).as_data()
        assert results["attacks"][-1]["adaptive"] == (tmp_path / "ran").exists() == load_code
    results = attack_stored(folder.path, [PluginEntry(name="token_set")], AttackSettings(), False).as_data()
    assert sorted(row["adaptive"] for row in results["attacks"]) == [False, True]


def test_a_failure_does_not_replace_a_result(tmp_path, plugins):
    folder = capture(tmp_path / "run")
    (tmp_path / "answer").write_text("anna")
    attack(folder, f"{plugins}:Fickle")
    (tmp_path / "answer").unlink()
    assert attack(folder, f"{plugins}:Fickle")["texts"] == ["anna"]


def test_a_defense_with_a_misspelt_hook_is_refused(tmp_path, plugins):
    with pytest.raises(InputError, match="would do nothing"):
        capture(tmp_path / "run", defenses=[f"{plugins}:Misspelt"])


def test_noise_that_was_clipped_is_seen_as_it_arrived(tmp_path):
    view = observe(capture(tmp_path, defenses=["noise", {"name": "clip", "max_norm": 0.01}])).view()
    name = "bert.embeddings.word_embeddings.weight"
    unused_rows = view.update[name][200:900]
    # An upper bound, since every tensor holds some signal too. The declared noise is 700 times as large.
    assert 1 <= view.noise[name] / unused_rows.std() <= 1.25


def test_a_truncated_capture_is_refused_by_name(tmp_path):
    folder = capture(tmp_path)
    path = folder.captures / "a-r1.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"a-r1\.safetensors is missing, truncated"):
        attack(folder, "token_set")


def test_an_empty_poisson_batch_is_not_scored(tmp_path):
    folder = capture(tmp_path, defenses=["dp_sgd"])
    folder.truth("a", 1).write_text('{"format": 1, "batches": [[]], "decoys": []}')
    row = attack(folder, "dlg", steps=1)
    assert row["status"] == "ok"
    assert row["scored"] is False
    assert row["rougeL"] is None


def test_noise_on_weights_is_seen_at_the_gradients_scale(tmp_path):
    view = observe(
        capture(tmp_path, upload="weights", lr=0.1, defenses=[{"name": "noise", "sigma": 1e-3}])
    ).view()
    name = "bert.embeddings.word_embeddings.weight"
    assert view.update[name].std() == pytest.approx(view.noise[name], rel=0.05)
    assert view.noise[name] == pytest.approx(1e-2)


def test_the_contract_check_notices_an_attack_that_does_not_repeat():
    class Restless(Attack):
        def reconstruct(self, observation, context):
            return Reconstruction(texts=[str(torch.Generator().seed())])

    with pytest.raises(AssertionError, match="another answer"):
        check_attack(Restless())


POOLING = """
from fedsim import MembershipAttack, NotApplicable, Reconstruction

class Crashes(MembershipAttack):
    def reconstruct_many(self, observations, context):
        if len(observations) > 1:
            raise self.error()
        return [Reconstruction(scores=[0] * len(observations[0].candidates))]

    def error(self):
        return KeyError("on purpose")

class Declines(Crashes):
    def error(self):
        return NotApplicable("on purpose")
"""


def test_a_pooled_test_is_never_run_again_round_by_round_in_silence(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(POOLING)
    job = {"clients": {"a": "builtin:medical"}, "defenses": ["lora"], "control": False, "rounds": 2}
    attacks = [f"{tmp_path}/mine.py:{name}" for name in ("Crashes", "Declines")]
    with pytest.raises(RunError, match="'Crashes' failed on a, round 2: KeyError") as failure:
        run_job(tmp_path / "run", **job, capture={"rounds": [1, 2]}, attacks=attacks)
    every = Results.load(tmp_path / "run/results.json").attacks
    assert [row.outcome.status for row in every if row.update.summed] == ["failed", "not_applicable"]
    rows = [row for row in every if not row.update.summed]
    assert "KeyError: " not in str(failure.value) + "".join(capsys.readouterr())
    assert rows[0].outcome.reason == "KeyError: 'on purpose'"
    assert [row.outcome.status for row in rows] == ["failed", "failed", "ok", "ok"]
    assert all("rounds that it could not test together" in row.outcome.weaknesses for row in rows[2:])


def test_an_observation_is_read_only(tmp_path):
    observation = observe(capture(tmp_path))
    before = dict(vars(observation))
    observation.view()
    assert vars(observation) == before
    with pytest.raises(AttributeError):
        observation.lengths = [3]


def test_an_attack_is_shown_what_its_observer_sees(tmp_path):
    class SeesOnlyB(Server):
        name = "neighbour"

        def changes(self, folder, run_id):
            return [each for each in super().changes(folder, run_id) if each.capture.client == "b"]

    folder, _ = capture(tmp_path), capture(tmp_path, client="b")
    captures = CaptureFolder(folder.captures, observer=SeesOnlyB())
    attempts = AttackRun("token_set", TokenSet(), folder, captures, 0, torch.device("cpu")).run(untracked)
    assert [(each.observer, each.client, each.status) for each in attempts] == [("neighbour", "b", "ok")]
