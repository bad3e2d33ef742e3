"""Pairs and long notes from a file to the saved model, against plain transformers."""

import json
import random
from itertools import compress

import pytest
import torch
import transformers

import fedsim
from fedsim import InputError, Record
from fedsim.attack.candidate_files import read_candidates
from fedsim.config.loading import load_config
from fedsim.data.windows import as_windows
from fedsim.defense.agreed import AgreedModel
from fedsim.models import trained_tensors
from fedsim.planning.hosts import prepare_node
from fedsim.planning.launch import Launch
from fedsim.planning.run import plan_run
from fedsim.store.folder import RunFolder
from fedsim.store.plans import ClientPlan
from fedsim.store.truth import Truth
from tests.grid import run_job
from tests.helpers import LABELS, TINY, observe

WORDS = ["fever", "cough", "insulin", "rash", "stable", "home", "court", "fraud", "monday", "asthma"]


def note(seed, sentences):
    rng = random.Random(seed)
    return " ".join(f"{' '.join(rng.choices(WORDS, k=rng.randint(4, 7)))}." for _ in range(sentences))


def settings(tmp_path, rows, **entry):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({**row, "label": "ab"[at % 2]}) + "\n" for at, row in enumerate(rows)))
    return {"task": "classification", "clients": {"a": {"path": str(path), **entry}}, "split": [2, 0, 1]}


def test_a_pair_from_a_file_gives_the_gradient_that_transformers_gives(tmp_path):
    pairs = [(note(seed, 1), note(-seed, 1)) for seed in range(1, 4)]
    config = settings(tmp_path, [{"premise": first, "hypothesis": second} for first, second in pairs])
    run_job(tmp_path / "run", **config | {"split": [1, 0, 0], "batch_size": 3})
    seen = observe(RunFolder(tmp_path / "run"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(TINY).eval()
    model.load_state_dict(seen.weights())
    batch = seen.tokenizer(*zip(*pairs, strict=True), padding=True, return_tensors="pt")
    model(**batch, labels=torch.tensor([0, 1, 0])).loss.backward()
    for name, tensor in seen.update().items():
        torch.testing.assert_close(tensor, model.get_parameter(name).grad, atol=1e-5, rtol=1e-3)
    candidates = read_candidates(config["clients"]["a"]["path"], seen).candidates
    assert [each.ids for each in candidates] == seen.tokenizer(*zip(*pairs, strict=True)).input_ids


def test_a_server_that_sees_no_data_must_be_told_of_pairs(tmp_path):
    rows = [{"premise": note(seed, 1), "hypothesis": note(-seed, 1)} for seed in range(1, 7)]

    def join(**entry):
        config = {**settings(tmp_path, rows, **entry), "model": TINY, "labels": ["a", "b"], "attacks": []}
        (tmp_path / "a.yaml").write_text(json.dumps(config))
        offered = plan_run(load_config(config), Launch(), here=[]).server.model
        return prepare_node(tmp_path / "a.yaml", "a", tmp_path, offered)

    with pytest.raises(fedsim.Refusal, match=r"clients\.a\.text"):
        join()
    assert ClientPlan.load(join(text=["premise", "hypothesis"]).client_plan(0)).model.pairs


def test_windows_of_a_note_stay_one_person_under_dp(tmp_path):
    notes = [note(seed, 70) for seed in range(6)]
    config = settings(tmp_path, [{"text": text} for text in notes]) | {"max_length": 128}
    with pytest.raises(InputError, match=r"long_text: truncate.*long_text: windows"):
        run_job(tmp_path / "refused", **config)
    private = [{"name": "dp_sgd", "noise_multiplier": 1.0}]
    results = run_job(
        tmp_path / "run", **config, long_text="windows", defenses=private, gradient_canaries=False
    )
    (client,), folder = results["clients"], RunFolder(tmp_path / "run")
    assert (client["people"], client["unit"]) == ({"train": 4, "dev": 0, "test": 2}, "record")
    held = {}
    for part, windows in ClientPlan.load(folder.client_plan(0)).records.items():
        for window in windows:
            held[part, window["person"]] = held.get((part, window["person"]), "") + window["text"]
    assert sorted(held.values()) == sorted(notes)
    drawn = {}
    for record in (trained := Truth.load(folder.truth("a", 1)).records):
        drawn[record.person] = drawn.get(record.person, "") + record.text
    assert drawn
    assert set(drawn.values()) <= set(notes)
    grant = read_candidates(config["clients"]["a"]["path"], observe(folder))
    line = {tuple(each.ids): place for each, place in zip(grant.candidates, grant.places, strict=True)}
    assert all(each.text in notes[line[tuple(each.ids)] - 1] for each in trained)


def saved(folder, task, long_text):
    agreed = AgreedModel(name=TINY, task=task, language="en", labels=LABELS[task], long_text=long_text)
    weights = {name: each.detach() for name, each in trained_tensors(agreed.build()).items()}
    fedsim.save_model(folder, agreed, weights, 24)
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("task", "long_text"),
    [("classification", None), ("classification", "windows"), ("multilabel", "windows")],
)
def test_prediction_pools_the_logits_of_windows(tmp_path, task, long_text):
    tokenizer = saved(tmp_path, task, long_text)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    texts = [
        *(note(seed, 1 + seed % 9) for seed in range(24)),
        *((note(seed, 1), note(-seed, 6)) for seed in range(8)),
    ]
    pooled = []
    for text in texts:
        whole = Record(text if isinstance(text, str) else "\x1f".join(text))
        windows = as_windows([whole], tokenizer, 24) if long_text else [whole]
        inputs = (tokenizer(*each.parts, truncation=True, return_tensors="pt") for each in windows)
        pooled.append(torch.cat([model(**each).logits for each in inputs]).mean(0))
    # With this bias, the answers differ from text to text.
    logits = torch.stack(pooled) - (middle := torch.stack(pooled).mean(0).detach())
    model.classifier.bias.data -= middle
    model.save_pretrained(tmp_path)
    chosen = logits > 0 if task == "multilabel" else logits == logits.amax(1, keepdim=True)
    wanted = [tuple(compress(LABELS[task], row)) for row in chosen]
    assert len(set(wanted)) > 1
    assert [each.all_labels for each in fedsim.predict(tmp_path, texts)] == wanted


def test_prediction_finds_the_entities_of_every_window(tmp_path):
    tokenizer, text = saved(tmp_path, "ner", "windows"), note(0, 12).replace("rash", "hydroxychloroquine")
    find = transformers.pipeline("ner", str(tmp_path), aggregation_strategy="first")
    wanted, start = [], 0
    for window in as_windows([Record(text)], tokenizer, 24):
        wanted += [
            (start + each["start"], start + each["end"], each["entity_group"]) for each in find(window.text)
        ]
        start += len(window.text)
    assert wanted[-1][0] > len(text) / 2
    assert list(fedsim.predict(tmp_path, [text])[0].entities) == wanted
    with pytest.raises(InputError, match="pair of two"):
        fedsim.predict(tmp_path, [("a", "b", "c")])
