"""A language model from config to verdict: as a job, as a finished model, and in someone else's app."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file

from fedsim import InputError
from fedsim.config.loading import load_config
from fedsim.store.results import Results
from fedsim.workflow.audit import AttackSettings, attack_stored
from tests.decoders import TEMPLATE, decoder, made_up, plan_of, write_lines
from tests.experiments.running import command
from tests.experiments.test_own_app import run_here
from tests.grid import run_job
from tests.helpers import ROOT, entries, write_records

RECORDS = made_up(60)
JOB = {"task": "causal_lm", "upload": "weights", "batch_size": 30, "split": [2, 1, 1]}


def rows_of(results, attack):
    return [
        row for row in (*results["attacks"], *results.get("other_observers", ())) if row["attack"] == attack
    ]


@pytest.fixture(scope="module")
def memorised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("memorised")
    clients = {"a": write_records(folder / "a.jsonl", RECORDS)}
    training = {"optimizer": "adamw", "lr": 3e-3, "steps": 70}
    settings = {"model": decoder("llama"), "clients": clients, "training": training, "attacks": ["confirm"]}
    return folder, run_job(folder / "run", **JOB, **settings, observers=["released"], control=False)


def test_memorised_identifiers_are_extracted_and_counted_in_people(memorised):
    folder, results = memorised
    (row,) = rows_of(results, "extract")
    counts = row["extraction"]
    assert 25 < row["exposed_records"]["exposed"] <= row["exposed_records"]["of"] == 30
    assert (counts["base"], counts["unused"]) == ({"exposed": 0, "of": 30}, {"exposed": 0, "of": 30})
    released = results["verdicts"][0]["observers"]["released"]
    assert (released["leak"], released["findings"]["extraction"]["verdict"]) == ("extraction", "leaks")
    report = (folder / "run/report.html").read_text()
    assert "can make the model write private identifiers" in report
    assert "learnt nothing" not in report
    stored = Results.load(folder / "run/results.json")
    assert stored.as_data() == results
    assert " pin " in json.dumps(results)
    assert " pin " not in json.dumps(stored.without_private_text().as_data())


def test_the_attack_gets_no_identifier_and_no_mark(memorised):
    (file,) = (memorised[0] / "run/reconstructions").glob("extract*/*.json")
    prompts, tokenizer = json.loads(file.read_text())["prompts"], plan_of("llama").tokenizer()
    assert prompts == sorted(prompts)
    assert {tokenizer.decode(ids) for ids in prompts} == {
        each.text[: each.entities[0].start - 1] for each in RECORDS
    }


def test_a_finished_model_leaks_only_what_it_was_trained_on(memorised, tmp_path):
    folder, _ = memorised
    plan = json.loads((folder / "run/state/clients/0.json").read_text())
    trained = write_lines(
        tmp_path / "trained.jsonl",
        [{key: each[key] for key in ("text", "entities")} for each in plan["records"]["train"]],
    )
    strangers = [write_records(tmp_path / f"{seed}.jsonl", made_up(30, seed)) for seed in (1, 2)]
    for name, file in (("true", trained), ("false", strangers[1])):
        files = "--trained", file, "--unused", strangers[0], "--out", name
        done = command(
            tmp_path, "fedsim", "audit-model", folder / "run/model", "--base", decoder("llama"), *files
        )
        assert done.returncode == 0, done.stderr
        results = json.loads((tmp_path / name / "results.json").read_text())
        (row,) = rows_of(results, "extract")
        assert (
            (row["leak"] == "extraction") == ("people with an identifier" in done.stdout) == (name == "true")
        )


def test_private_training_on_chats_is_within_the_limit_beside_the_base_model(tmp_path):
    chats = [
        {"messages": [{"role": "user", "content": "who"}, {"role": "assistant", "content": each.text}]}
        for each in RECORDS
    ]
    settings = {
        "model": decoder("gpt2"),
        "clients": {"a": write_lines(tmp_path / "a.jsonl", chats)},
        "max_length": 40,
    }
    settings |= {
        "chat_template": TEMPLATE,
        "answers_only": True,
        "gradient_canaries": False,
        "rounds": 2,
        "evaluate_every": 1,
    }
    defenses = ["lora", {"name": "dp_sgd", "target_epsilon": 1}]
    results = run_job(
        tmp_path / "run", **JOB, **settings, defenses=defenses, attacks=["confirm"], control=False
    )
    (verdict,), utility = results["verdicts"], results["utility"]
    assert {each["verdict"] for each in verdict["observers"].values()} == {"within limit"}
    assert any("writes identifiers" in each for each in verdict["observers"]["released"]["untested"])
    assert utility["metric"] == "perplexity"
    assert utility["test"] != utility["trivial"]["test"] == utility["history"][0]["trivial"]["test"]
    assert utility["test"] == pytest.approx(utility["trivial"]["test"], rel=0.2)
    assert f"(base model {utility['trivial']['test']:.1f})" in (tmp_path / "run/report.html").read_text()


def test_the_flowertune_example_is_audited_from_end_to_end(tmp_path):
    app = shutil.copytree(ROOT / "examples/flowertune", tmp_path / "app") / "pyproject.toml"
    app.write_text(app.read_text().replace("HuggingFaceTB/SmolLM2-135M", decoder("llama")))
    run_here(tmp_path)
    found = attack_stored(
        tmp_path / "audit", entries(["confirm"]), AttackSettings(observers=["server", "released"]), False
    )
    assert [each.verdict for each in found.verdicts] == ["leaks"] * 2
    tests = [row.extraction for row in found.attacks if row.extraction]
    assert [(each.exposed_records.of, each.unused.of) for each in tests] == [(40, 40)] * 2
    assert peft.PeftModel.from_pretrained(plan_of("llama").build(), tmp_path / "final_adapter")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_saved_weights_and_their_adapter_are_imported_and_audited(tmp_path, kind):
    lora = peft.LoraConfig(r=16, task_type="CAUSAL_LM", fan_in_fan_out=kind == "gpt2")
    model, tokenizer = peft.get_peft_model(plan_of(kind).build(), lora).eval(), plan_of(kind).tokenizer()
    for name, records in (("before", RECORDS[1:9]), ("after", RECORDS[:1])):
        for ids in (torch.tensor([tokenizer(each.text).input_ids]) for each in records):
            model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        model.zero_grad()
        model.save_pretrained(tmp_path / name)
        save_file(peft.get_peft_model_state_dict(model), tmp_path / f"{name}.safetensors")
    settings = [
        f"--set={each}" for each in ("batch_size=1", "steps=1", "optimizer=sgd", "lr=0.1", "dropout=false")
    ]
    files = "before.safetensors", "after.safetensors"
    done = command(tmp_path, "fedsim", "import", "--model", "before", *files, "--out", "run", *settings)
    assert done.returncode == 0, done.stderr
    (row,) = attack_stored(tmp_path / "run", entries(["untangle"]), AttackSettings(), False).attacks
    assert row.outcome.texts == [RECORDS[0].text.rpartition(" ")[0]]
    trained, unused = (
        write_records(tmp_path / f"{name}.jsonl", each)
        for name, each in (("in", RECORDS[:9]), ("out", RECORDS[9:]))
    )
    done = command(
        tmp_path,
        "fedsim",
        "audit-model",
        "after",
        "--base",
        decoder(kind),
        "--trained",
        trained,
        "--unused",
        unused,
        "--out",
        "audit",
    )
    assert done.returncode == 0, done.stderr
    assert (
        rows_of(json.loads((tmp_path / "audit/results.json").read_text()), "confirm")[0]["membership"]["auc"]
        > 0.8
    )


@pytest.mark.parametrize("setting", [{"answers_only": True}, {"chat_template": TEMPLATE}])
def test_a_key_of_language_models_is_refused_under_another_task(setting):
    with pytest.raises(InputError, match="needs `task: causal_lm`"):
        load_config(setting)
