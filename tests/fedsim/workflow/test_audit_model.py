"""`fedsim audit-model` on tiny models that were trained without fedsim."""

import copy
import csv
import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from typer.testing import CliRunner

from fedsim import InputError, Training, trained_tensors
from fedsim.attack.observation import CaptureFolder
from fedsim.base.errors import GateTripped
from fedsim.cli.main import app
from fedsim.data.encoding import as_given, encode
from fedsim.data.records import PAIR_SEPARATOR, Record
from fedsim.defense.trained import PLAN, save_model
from fedsim.models.building import build_model
from fedsim.models.hub import load_tokenizer
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Truth
from fedsim.training.batches import Batch
from fedsim.training.local import train_locally
from fedsim.workflow.audit_model import audit_model
from fedsim.workflow.reporting import report_on
from tests.attacks.test_confirm import made_up
from tests.fedsim.foreign.test_saved_weights import ADAPTERS
from tests.fedsim.models.untrained import untrained
from tests.helpers import LABELS, TINY, entries, model_plan, write_records

TRAINED, UNUSED, ALSO_UNUSED = made_up(24, 0), made_up(80, 1), made_up(60, 2)


def trained(task="classification", records=TRAINED, adapt=lambda model: model, lr=1e-4, tokenizer=None):
    model, tokenizer = adapt(build_model(TINY, task, LABELS[task], seed=7)), tokenizer or load_tokenizer(TINY)
    core = getattr(model, "get_base_model", lambda: model)()
    encoded = encode(records, tokenizer, task=task, labels=LABELS[task], max_length=64)
    steps = [as_given(encoded[start::3], tokenizer, task, epoch) for epoch in (0, 1) for start in range(3)]
    training = Training(upload="weights", optimizer="adamw", lr=lr, dropout=0)
    train_locally(core, [Batch.of(each, core) for each in steps], training, seed=0)
    return model


def with_lora(model, **options):
    torch.manual_seed(3)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"], **options)
    return peft.get_peft_model(model, config)


def frozen(prefix):
    def adapt(model):
        model.get_submodule(prefix).requires_grad_(False)
        return model

    return adapt


@pytest.fixture(scope="module")
def classifier():
    return trained(adapt=frozen("bert.embeddings"))


def saved(model, folder):
    model.save_pretrained(folder / "tuned")
    return str(folder / "tuned")


def audit(folder, model, members=TRAINED, others=UNUSED[:40], base=TINY, **options):
    files = write_records(folder / "trained.jsonl", members), write_records(folder / "unused.jsonl", others)
    return audit_model(
        model if isinstance(model, str) else saved(model, folder), base, files, folder / "out", options
    )


def answer(results):
    (verdict,) = results.verdicts
    return verdict.observers["released"].verdict


def auc(results):
    (result,) = results.attacks
    return result.membership.auc


def test_the_command_convicts_a_model_and_trips_the_gate(tmp_path, classifier):
    files = [write_records(tmp_path / f"{side}.jsonl", each) for side, each in enumerate((TRAINED, UNUSED))]
    out = tmp_path / "out"
    command = [
        "audit-model",
        saved(classifier, tmp_path),
        "--base",
        TINY,
        "--out",
        str(out),
        "--fail-on-leak",
    ]
    ran = CliRunner().invoke(app, [*command, "--trained", files[0], "--unused", files[1]])
    assert isinstance(ran.exception, GateTripped)
    results = json.loads((out / "results.json").read_text())
    assert results["status"] == "complete"
    assert results["verdicts"][0]["observers"]["released"]["verdict"] == "leaks"
    assert results["attacks"][0]["membership"]["auc"] > 0.98
    assert not results["controls"]
    assert "finished model" in str(CliRunner().invoke(app, ["attack", str(out)]).exception)
    report_on(out, redact=True)
    assert "leaks" in (out / "report.html").read_text()
    assert str(tmp_path) not in (out / "redacted" / "results.json").read_text()


@pytest.mark.parametrize("labelled", [True, False])
def test_two_unused_files_get_no_leak_found_after_a_control_that_leaks(tmp_path, classifier, labelled):
    files = [[each if labelled else Record(each.text) for each in side] for side in (ALSO_UNUSED, UNUSED)]
    results = audit(tmp_path, classifier, *files)
    assert answer(results) == "no leak found"
    assert [each.leak for each in results.controls] == ["membership"]


MULTILABEL = [
    each.with_labels([each.label, "other"][: 1 + place % 2]) for place, each in enumerate(TRAINED + UNUSED)
]
KINDS = {
    "ner": ({"task": "ner"}, None),
    "ner without tags": ({"task": "ner"}, lambda each: Record(each.text)),
    "masked lm": ({"task": "mlm"}, None),
    "other names": ({}, lambda each: replace(each, label=each.label[::-1])),
    "lora": ({"adapt": with_lora, "lr": 3e-4}, None),
    "dora": ({"adapt": lambda model: with_lora(model, use_dora=True), "lr": 3e-4}, None),
}


@pytest.mark.parametrize(("how", "rewrite"), KINDS.values(), ids=KINDS)
def test_it_convicts_each_kind(tmp_path, how, rewrite):
    files = [list(map(rewrite or (lambda each: each), side)) for side in (TRAINED, UNUSED[:40])]
    assert answer(audit(tmp_path, trained(**how), *files)) == "leaks"


@pytest.mark.parametrize("kind", ["ia3", "prompt", "prefix"])
def test_other_adapters_are_audited_as_peft_saved_them(tmp_path, kind):
    rows = load_tokenizer(TINY)([each.text for each in TRAINED[:4]], padding=True, return_tensors="pt")
    config = ADAPTERS[kind](task_type="SEQ_CLS")
    model = stepped(
        rows, [each.label for each in TRAINED[:4]], lambda each: peft.get_peft_model(each, config)
    )
    results = audit(tmp_path, model, TRAINED[:4], UNUSED[:4], labels=LABELS["classification"])
    assert results.attacks[0].membership.members == 4
    (observation,) = CaptureFolder(tmp_path / "out/captures").observations()
    rebuilt = observation.model()
    rebuilt.load_state_dict(observation.reply(), strict=False)
    torch.testing.assert_close(rebuilt(**rows).logits, model(**rows).logits)


def test_several_labels_tell_an_adapters_loss(tmp_path):
    model = trained("multilabel", MULTILABEL[:24], with_lora, lr=3e-4)
    results = audit(tmp_path, model, MULTILABEL[:24], MULTILABEL[24:64], labels=LABELS["multilabel"])
    assert (results.config["task"], answer(results)) == ("multilabel", "leaks")


def test_an_adapter_goes_by_its_hub_name_and_must_leave_nothing_random(tmp_path, monkeypatch):
    repository, commit = tmp_path / "cache" / "models--someone--adapter", "0" * 40
    model = trained(adapt=with_lora, lr=3e-4)
    for part in (model, model.config):
        part.save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    for name, base in (("base", transformers.AutoModel), ("no-pooler", transformers.AutoModelForMaskedLM)):
        for kind in (base, transformers.AutoTokenizer):
            kind.from_pretrained(TINY).save_pretrained(tmp_path / name)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    with pytest.raises(InputError, match="pooler"):
        audit(tmp_path, "someone/adapter", base=str(tmp_path / "no-pooler"), offline=True)
    assert answer(audit(tmp_path, "someone/adapter", base=str(tmp_path / "base"), offline=True)) == "leaks"


def test_a_merged_adapter_is_convicted_too(tmp_path):
    assert answer(audit(tmp_path, trained(adapt=with_lora, lr=3e-4).merge_and_unload())) == "leaks"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_can_convict_but_never_clears(tmp_path, dtype):
    results = audit(tmp_path, trained(lr=3e-4).to(dtype))
    assert answer(results) == "leaks"
    assert results.attacks[0].outcome.weaknesses == ["weights that were rounded to half precision"]


GROWN = {
    "all": lambda model: model,
    "frozen": frozen("bert.embeddings"),
    "lora": lambda model: with_lora(model, trainable_token_indices=[30522]),
}


@pytest.mark.parametrize("adapt", GROWN.values(), ids=GROWN)
def test_added_tokens_need_their_tokenizer_and_rule_no_record_out(tmp_path, adapt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY)
    tokenizer.add_tokens(["zzyzx"])
    members, others = (
        [replace(each, text=f"{each.text} zzyzx") for each in side] for side in (TRAINED, UNUSED)
    )

    def grown(model):
        model.resize_token_embeddings(len(tokenizer))
        return adapt(model)

    model = saved(trained(records=members, adapt=grown, tokenizer=tokenizer), tmp_path)
    with pytest.raises(InputError, match="more tokens"):
        audit(tmp_path, model, members, others)
    tokenizer.save_pretrained(model)
    assert auc(audit(tmp_path, model, members, others[:40])) > (0.8 if adapt is GROWN["lora"] else 0.98)


def test_a_bare_file_of_a_wrapper_scores_as_its_folder_does(tmp_path, classifier):
    torch.save(torch.nn.ModuleDict({"net": classifier}).state_dict(), tmp_path / "last.pt")
    with pytest.raises(InputError, match="--set task=classification"):
        audit(tmp_path, str(tmp_path / "last.pt"))
    options = {"task": "classification", "labels": LABELS["classification"]}
    results = audit(tmp_path, str(tmp_path / "last.pt"), **options)
    assert answer(results) == "leaks"
    (observation,) = CaptureFolder(tmp_path / "out/captures").observations()
    torch.testing.assert_close(observation.reply(), trained_tensors(classifier), rtol=0, atol=0)


def stepped(rows, labels, adapt=lambda model: model):
    """One step of transformers' own, on what its tokenizer gave."""
    model = adapt(build_model(TINY, "classification", LABELS["classification"], seed=7)).eval()
    targets = torch.tensor([LABELS["classification"].index(each) for each in labels])
    model(**rows, labels=targets).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    return model


@pytest.mark.parametrize("with_segments", [True, False])
def test_pairs_are_tested_with_the_segment_ids_that_the_weights_show(tmp_path, with_segments):
    members, others = (
        [
            Record(f"{a.text}{PAIR_SEPARATOR}{b.text}", a.label)
            for a, b in zip(side[::2], side[1::2], strict=True)
        ]
        for side in (TRAINED, UNUSED[:40])
    )
    how = {"padding": True, "return_tensors": "pt", "return_token_type_ids": with_segments}
    rows = load_tokenizer(TINY)(*map(list, zip(*(each.parts for each in members), strict=True)), **how)
    model = saved(stepped(rows, [each.label for each in members]), tmp_path)
    for name, records in (("a.csv", members), ("b.csv", others)):
        with (tmp_path / name).open("w", newline="") as file:
            table = [(*each.parts, each.label) for each in records]
            csv.writer(file).writerows([("premise", "hypothesis", "label"), *table])
    results = audit_model(
        model, TINY, (str(tmp_path / "a.csv"), str(tmp_path / "b.csv")), tmp_path / "out", {}
    )
    assert (answer(results), auc(results)) == ("leaks", 1)
    rebuilt = CaptureFolder(tmp_path / "out/captures").observations()[0].model()
    truth = Truth.load(RunFolder(tmp_path / "out").truth("model", 1)).records
    given = Batch.of(truth, rebuilt).inputs(rebuilt)
    assert torch.equal(given["input_ids"], rows.input_ids)
    assert (
        torch.equal(given["token_type_ids"], rows.token_type_ids)
        if with_segments
        else "token_type_ids" not in given
    )


def test_long_notes_need_a_choice_and_their_windows_stay_one_person(tmp_path, classifier):
    notes = [Record(" ".join([each.text] * 90), each.label) for each in TRAINED[:4]]
    with pytest.raises(InputError, match="long_text: truncate"):
        audit(tmp_path, classifier, notes[:2], notes[2:])
    # Only the end of each note was trained on.
    members, others = (
        [Record(f"{'the ' * 62}{each.text}", each.label) for each in side]
        for side in (TRAINED[:12], UNUSED[:20])
    )
    results = audit(tmp_path, classifier, members, others, long_text="windows", max_length=64)
    assert (results.attacks[0].membership.members, results.clients[0].records["train"]) == (12, 24)
    assert answer(results) == "leaks"


def test_a_runs_model_brings_its_label_map_and_its_length(tmp_path, classifier):
    plan = model_plan().model_copy(update={"label_map": {"unsure": None}})
    save_model(tmp_path / "model", plan, dict(classifier.named_parameters()), max_length=12)
    members = [*TRAINED[:6], Record("nobody knows", "unsure")]
    results = audit(tmp_path, str(tmp_path / "model"), members, UNUSED[:6])
    assert (results.clients[0].records["train"], results.config["max_length"]) == (6, 12)


def test_a_model_that_a_plug_in_built_is_refused_and_its_code_is_not_run(tmp_path, classifier):
    (code := tmp_path / "tuning.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    model = saved(classifier, tmp_path)
    load_tokenizer(TINY).save_pretrained(model)
    model_plan().model_copy(update={"tunings": tuple(entries([f"{code}:Own"]))}).save(
        tmp_path / "tuned" / PLAN
    )
    with pytest.raises(InputError, match=r"tuning\.py:Own, and cannot be audited without that code"):
        audit(tmp_path, model)
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "out").exists()


def test_records_and_people_in_both_files_do_not_count_as_unused(tmp_path, classifier):
    results = audit(tmp_path, classifier, TRAINED, TRAINED[:10] + UNUSED[:12])
    assert (results.attacks[0].membership.members, results.attacks[0].membership.non_members) == (24, 12)
    assert any("10 records" in each for each in results.warnings)
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(InputError, match="none is left"):
        audit(tmp_path, classifier, TRAINED, TRAINED[:10])

    for name, records, first in (("a.csv", TRAINED, 0), ("b.csv", UNUSED[:24], 10)):
        with (tmp_path / name).open("w", newline="") as file:
            rows = [(first + place // 2, "-", each.text, each.label) for place, each in enumerate(records)]
            csv.writer(file).writerows([("who", "text", "note", "label"), *rows])
    files = str(tmp_path / "a.csv"), str(tmp_path / "b.csv")
    results = audit_model(
        str(tmp_path / "tuned"), TINY, files, tmp_path / "out", {"person": "who", "text": "note"}
    )
    assert (results.attacks[0].membership.members, results.attacks[0].membership.non_members) == (12, 10)


def test_a_wrong_base_is_refused_or_named_as_a_weakness(tmp_path, classifier):
    torch.manual_seed(1)
    relative = transformers.AutoModel.from_pretrained(TINY)
    for folder, model in (
        ("unrelated", type(relative)(copy.deepcopy(relative.config))),
        ("relative", relative),
    ):
        for tensor in model.parameters():
            tensor.data += 0.3 * tensor.std() * torch.randn(len(tensor), *[1] * (tensor.dim() - 1))
        model.save_pretrained(tmp_path / folder)
        load_tokenizer(TINY).save_pretrained(tmp_path / folder)
    for base in (untrained(tmp_path, "roberta"), untrained(tmp_path, "bert", 256), tmp_path / "unrelated"):
        with pytest.raises(InputError, match="is not the base"):
            audit(tmp_path, classifier, base=str(base))
    assert not (tmp_path / "out").exists()
    for name, model in (("whole", classifier), ("adapter", trained(adapt=with_lora))):
        (tmp_path / name).mkdir()
        results = audit(tmp_path / name, model, ALSO_UNUSED[:8], UNUSED[:8], base=str(tmp_path / "relative"))
        assert any("base" in each for each in results.attacks[0].outcome.weaknesses)


REFUSED = {
    "untrained": (lambda model: model, {}, "no training to audit"),
    "an untrained adapter": (with_lora, {}, "no training to audit"),
    "no head": (lambda model: model.bert, {}, "holds no head"),
    "pissa": (lambda model: with_lora(model, init_lora_weights="pissa"), {}, "Merge it"),
    "another task": (lambda model: model, {"task": "ner"}, "has a head for classification"),
    "too few labels": (lambda model: model, {"labels": ["one"]}, "2 outputs"),
    "a misspelt key": (lambda model: model, {"max_lenght": 9}, "max_length"),
}


@pytest.mark.parametrize(("adapt", "options", "message"), REFUSED.values(), ids=REFUSED)
def test_it_says_why_it_cannot_audit(tmp_path, adapt, options, message):
    with pytest.raises(InputError, match=message):
        audit(
            tmp_path, adapt(build_model(TINY, "classification", LABELS["classification"], seed=7)), **options
        )
    assert not (tmp_path / "out").exists()
