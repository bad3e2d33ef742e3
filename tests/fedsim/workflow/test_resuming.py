"""Resuming, and stored folders that are damaged, mixed up or old."""

import shutil

import pytest

from fedsim import Client, InputError, RunError, load_model
from fedsim.config.loading import load_config
from fedsim.planning.origin import record_start, require_same_sources
from fedsim.store.folder import RunFolder
from fedsim.workflow.audit import AttackSettings, attack_stored
from fedsim.workflow.reporting import report_on
from tests.experiments.running import assert_same_run, results
from tests.grid import InProcessGrid, run_job
from tests.helpers import RECORDS, ROOT, entries, write_records


def failing(kind, after):
    class Failing(InProcessGrid):
        seen = 0

        def deliver(self, message):
            reply = super().deliver(message)
            self.seen += message.metadata.message_type == kind
            if self.seen > after:
                raise RunError("on purpose")
            return reply

    return Failing


@pytest.mark.parametrize(
    "server",
    [{}, {"lr": 0}, {"strategy": "fedyogi", "lr": 1e-3}, {"strategy": "fedavg", "clients_per_round": 1}],
    ids=str,
)
def test_a_resumed_run_equals_an_undisturbed_one_to_the_bit(tmp_path, server):
    job = {
        "server": server,
        "rounds": 4,
        "evaluate_every": 2,
        "capture": {"rounds": [3]},
        "split": [96, 2, 2],
    }
    job["defenses"] = ["lora", "dp_sgd"]
    run_job(tmp_path / "whole", **job)
    for grid in (failing("evaluate", 1), failing("train", 0), failing("train", 1)):
        with pytest.raises(RunError, match=r"on purpose\n.*--resume"):
            run_job(tmp_path / "run", grid, resume=True, **job)
    run_job(tmp_path / "run", resume=True, **job)
    assert_same_run(tmp_path / "whole", tmp_path / "run")


def test_a_run_whose_data_has_changed_is_not_resumed(tmp_path):
    job = {"clients": {"a": write_records(tmp_path / "a.jsonl", RECORDS)}, "defenses": ["lora"]}
    run_job(tmp_path / "run", **job)
    write_records(tmp_path / "a.jsonl", RECORDS[:3])
    with pytest.raises(InputError, match=r"a\.jsonl has changed"):
        run_job(tmp_path / "run", resume=True, **job)


@pytest.mark.parametrize(
    "change",
    [
        lambda notes: (notes / "ill/1.txt").write_text("another note"),
        lambda notes: (notes / "well/9.txt").write_text("one more note"),
        lambda notes: (notes / "ill/1.txt").rename(notes / "well/1.txt"),
    ],
    ids=["edited", "added", "relabelled"],
)
def test_a_changed_folder_of_notes_is_noticed_and_clutter_is_not(tmp_path, change):
    notes = tmp_path / "notes"
    for number, record in enumerate(RECORDS):
        (ward := notes / ("well", "ill")[number % 2]).mkdir(parents=True, exist_ok=True)
        (ward / f"{number}.txt").write_text(record.text)
    folder, config = RunFolder(tmp_path / "run"), load_config({"clients": {"a": str(notes)}})
    record_start(folder, config)
    (notes / "ill/.DS_Store").write_bytes(b"\0")
    require_same_sources(folder, config)
    change(notes)
    with pytest.raises(InputError, match="notes has changed"):
        require_same_sources(folder, config)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twins")
    for name in ("one", "two"):
        run_job(folder / name, defenses=["freeze_embeddings"], split=[1, 0, 0])
    return folder


def test_another_config_is_refused_and_a_finished_run_is_left_alone(twins):
    job = {"defenses": ["freeze_embeddings"], "split": [1, 0, 0]}
    with pytest.raises(InputError, match="another batch_size"):
        run_job(twins / "two", resume=True, **job, batch_size=3)
    assert run_job(twins / "two", failing("query", 0), resume=True, **job)["status"] == "complete"


def test_resume_never_clears_a_folder_that_is_not_a_run(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state/mine.txt").write_text("mine")
    with pytest.raises(InputError, match="never overwrites"):
        run_job(tmp_path, resume=True)
    assert (tmp_path / "state/mine.txt").exists()


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("two/captures/a-r1.json", "captures/a-r1.json"),
        ("two/captures/a-r1.safetensors", "captures/a-r1.safetensors"),
        ("one/captures/b-r1.safetensors", "captures/a-r1.safetensors"),
        ("one/captures/b-r1.json", "captures/c-r1.json"),
        ("two/captures/weights/r1.safetensors", "captures/weights/r1.safetensors"),
        ("two/truth/a-r1.json", "truth/a-r1.json"),
    ],
)
def test_a_foreign_file_is_refused_by_name(twins, tmp_path, source, target):
    shutil.copytree(twins / "one", tmp_path / "run")
    shutil.copy(twins / source, tmp_path / "run" / target)
    with pytest.raises(InputError, match=f"{target} is (from another|a copy)"):
        attack_stored(tmp_path / "run", entries(["token_set"]), AttackSettings(), False)


@pytest.mark.parametrize(("stored", "recovery"), [("format-1", 100), ("format-2", 100), ("format-3", 0)])
def test_a_folder_of_each_format_opens_whole(tmp_path, stored, recovery):
    folder = shutil.copytree(ROOT / "tests/stored" / stored, tmp_path / "run")
    before = results(folder)
    report_on(folder, redact=False)
    after = results(folder)
    assert [(row["rougeL"], row["nerr"], row["texts"]) for row in after["attacks"]] == [
        (row["rougeL"], row["nerr"], row["texts"]) for row in before["attacks"]
    ]
    assert [(row["membership"] or {}).get("auc") for row in after["attacks"]] == pytest.approx(
        [(row.get("membership") or {}).get("auc") for row in before["attacks"]]
    )
    assert after["utility"] == before["utility"]
    assert (folder / "report.html").exists()
    rows = attack_stored(folder, entries(["token_set"]), AttackSettings(), False).as_data()["attacks"]
    assert {
        (row["token_recovery"], row["control"]["token_recovery"])
        for row in rows
        if row["attack"] == "token_set"
    } == {(recovery, 100)}


def test_a_stored_ledger_is_carried_on(tmp_path):
    ledger = shutil.copytree(ROOT / "tests/stored/format-3-ledger", tmp_path / "ledger")
    job = {"clients": {"a": "builtin:medical"}, "defenses": ["lora", "dp_sgd"], "split": [1, 0, 0]}
    (client,) = run_job(tmp_path / "run", **job, privacy_ledger=str(ledger))["clients"]
    assert (client["privacy"]["steps"], client["privacy"]["history"][0]) == (2, [0.5, 0.25, 1])
    assert client["privacy"]["epsilon"] > 8.7


def test_a_folder_with_sums_opens_whole_and_its_ledger_keeps_its_unit(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-4", tmp_path / "run")
    before = results(folder)
    after = attack_stored(folder, entries(["confirm"]), AttackSettings(control=False), False).as_data()
    for key in ("attacks", "other_observers"):
        assert {(row["id"], row["client"], row["true_records"]) for row in after[key]} >= {
            (row["id"], row["client"], row["true_records"]) for row in before[key]
        }
    assert [(each["verdict"], each["guarantee"]) for each in after["verdicts"]] == [
        ("within limit", each["guarantee"]) for each in before["verdicts"]
    ]
    assert load_model(folder / "model")[0].config.id2label == {0: "a", 1: "b"}
    ledger = shutil.copytree(ROOT / "tests/stored/format-4-ledger", tmp_path / "ledger")
    account = Client("a", 0, memory_file=ledger / "a.json").account()
    assert (account["unit"], account["steps"]) == ("person", 4)
