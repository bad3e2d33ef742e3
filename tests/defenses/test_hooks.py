"""The hooks on records, the loss and state, through the examples in the guide to adding a defense."""

import json
import random
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from pydantic import PrivateAttr
from safetensors.torch import load_file

from fedsim import Defense, RunError, check_defense
from fedsim.config.schema import PluginEntry
from fedsim.data.records import Record
from fedsim.defense.loading import load_defense
from fedsim.store.truth import Truth
from tests.experiments.plain import flat
from tests.experiments.running import assert_same_run, observations
from tests.grid import InProcessGrid, run_job
from tests.helpers import RECORDS, ROOT, attack, capture, observe, write_records

GUIDE = (ROOT / "docs/add-a-defense.md").read_text()
EXAMPLES = {
    re.search(r"class (\w+)", code)[1]: code
    for code in re.findall(r"```python\n(.*?class .*?)```", GUIDE, re.S)
}


@pytest.fixture
def example(tmp_path):
    def example(name):
        (tmp_path / f"{name}.py").write_text(EXAMPLES[name])
        return f"{tmp_path}/{name}.py:{name}"

    return example


@pytest.mark.parametrize("name", ["Flip", "MaskDigits", "SmoothLabels", "ErrorFeedback"])
def test_each_example_is_short_and_keeps_the_contract(example, name):
    assert len(EXAMPLES[name].splitlines()) < 30
    check_defense(load_defense(PluginEntry(name=example(name))))


@pytest.mark.parametrize("more", [[], [{"name": "dp_sgd", "noise_multiplier": 0}]], ids=["plain", "dp_sgd"])
def test_the_model_trains_on_the_rewritten_text_and_the_truth_keeps_the_original(tmp_path, example, more):
    own = capture(
        tmp_path / "own", [Record("call 555 1234", "legal")], defenses=[example("MaskDigits"), *more]
    )
    masked = capture(tmp_path / "masked", [Record("call 000 0000", "legal")], defenses=more)
    torch.testing.assert_close(observe(own).reply(), observe(masked).reply())
    assert Truth.load(own.truth("a", 1)).records[0].text == "call 555 1234"


def test_a_record_is_rewritten_alike_in_every_round_and_is_never_cleared(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from dataclasses import replace\nimport torch\nfrom fedsim import Defense\n"
        "class Numbers(Defense):\n"
        "    def rewrite(self, record, generator):\n"
        "        return replace(record, text=str(torch.randint(10**6, (), generator=generator).item()))\n"
        "    def allow_for(self, view):\n        return view\n"
    )
    found = run_job(
        tmp_path / "run",
        clients={
            "a": write_records(tmp_path / "a.jsonl", [Record(each.text, each.label) for each in RECORDS])
        },
        defenses=[f"{tmp_path}/mine.py:Numbers"],
        **{"task": "classification", "split": [1, 0, 0], "batch_size": 4, "rounds": 2, "server": {"lr": 0}},
        **{"capture": {"rounds": [1, 2]}, "attacks": ["token_set"], "control": False},
    )
    first, second = found["attacks"]
    assert set(first["texts"][0].split()) == set(second["texts"][0].split())
    assert len(first["texts"][0].split()) > 6
    assert (first["not_allowed_for"], found["verdicts"][0]["verdict"]) == (["Numbers"], "inconclusive")


@pytest.mark.parametrize("task", ["classification", "ner"])
@pytest.mark.parametrize("max_norm", [None, 0.1], ids=["plain", "dp_sgd"])
def test_the_gradient_is_that_of_the_changed_loss(tmp_path, example, task, max_norm):
    private = [{"name": "dp_sgd", "noise_multiplier": 0, "max_grad_norm": max_norm}] if max_norm else []
    folder = capture(tmp_path / "run", RECORDS, task, [example("SmoothLabels"), *private])
    observation, records = observe(folder), Truth.load(folder.truth("a", 1)).records
    model, expected = observation.model(), 0
    targets = sum(label >= 0 for record in records for label in record.labels)
    for record in records:
        logits, labels = model(torch.tensor([record.ids])).logits.flatten(0, -2), torch.tensor(record.labels)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        gradient = flat(dict(enumerate(torch.autograd.grad(loss, list(model.parameters())))))
        expected += gradient * (max_norm / gradient.norm() / 4 if max_norm else (labels >= 0).sum() / targets)
    assert (flat(observation.reply()) - expected).norm() < 1e-3 * expected.norm()


def test_a_changed_loss_is_never_cleared_by_attacks_that_use_the_plain_one(tmp_path):
    (tmp_path / "mine.py").write_text(
        EXAMPLES["SmoothLabels"] + "    def allow_for(self, view):\n        return view\n"
    )
    row = attack(
        capture(tmp_path / "run", defenses=[f"{tmp_path}/mine.py:SmoothLabels", "dp_sgd"]), "token_set"
    )
    assert (row["adaptive"], row["not_allowed_for"]) == (False, ["SmoothLabels"])


def test_state_is_carried_from_round_to_round_and_through_a_resumed_one(tmp_path, example):
    class LosesRoundTwo(InProcessGrid):
        def deliver(self, message):
            reply = super().deliver(message)
            if message.content.config_records.get("config", {}).get("server-round") == 2:
                raise RunError("on purpose")
            return reply

    job = {"rounds": 3, "capture": {"rounds": [1, 2, 3]}, "server": {"lr": 0}, "split": [1, 0, 0]}
    job["clients"], private = {"a": "builtin:medical"}, ["lora", "dp_sgd"]
    run_job(tmp_path / "dense", **job, defenses=private)
    job["defenses"] = [*private, example("ErrorFeedback")]
    run_job(tmp_path / "whole", **job)
    with pytest.raises(RunError, match="on purpose"):
        run_job(tmp_path / "run", LosesRoundTwo, **job)
    run_job(tmp_path / "run", resume=True, **job)
    assert_same_run(tmp_path / "whole", tmp_path / "run")
    dense, sent = (
        sum(observations(tmp_path / name, number)["a"].reply()["classifier.weight"] for number in (1, 2, 3))
        for name in ("dense", "run")
    )
    withheld = load_file(tmp_path / "run/state/defenses/a/3.safetensors")["2/classifier.weight"]
    assert withheld.count_nonzero() > 0.8 * withheld.numel()
    torch.testing.assert_close(sent + withheld, dense)


def test_a_client_logs_who_took_part_in_every_round(tmp_path):
    path = write_records(tmp_path / "a.jsonl", [*RECORDS, *RECORDS[:2]])
    run_job(tmp_path / "run", clients={"a": path}, split=[1, 0, 0], rounds=3, defenses=["lora"])
    logged = [json.loads((tmp_path / f"run/truth/participation/a-r{n}.json").read_text()) for n in (1, 2, 3)]
    pairs = [tuple(pair) for own in logged for step in own["steps"] for pair in step]
    assert (len({id_ for id_, _ in pairs}), len({person for _, person in pairs})) == (6, 4)
    assert pairs[:2] == [
        (each.id, each.person) for each in Truth.load(tmp_path / "run/truth/a-r1.json").records
    ]


def fail(*_):
    raise KeyError("on purpose")


class Counts(Defense):
    _calls: int = PrivateAttr(0)

    def protect(self, update, generator):
        self._calls += 1
        return {name: tensor * self._calls for name, tensor in update.items()}


@pytest.mark.parametrize(
    ("hooks", "breach"),
    [
        ({"configure": lambda self, training, client: training.replace(gradient=fail)}, "on purpose"),
        ({"configure": lambda self, training, client: None}, "must return the Training"),
        ({"admit": fail}, "on purpose"),
        ({"rewrite": lambda self, record, generator: record.text}, "not a Record"),
        ({"rewrite": lambda self, record, generator: replace(record, text="x")}, "outside the text"),
        (
            {"rewrite": lambda self, record, _: replace(record, text=f"{record.text} {torch.rand(())}")},
            "randomness",
        ),
        ({"loss": lambda self, loss, logits, labels: loss.detach()}, "scalar tensor"),
        ({"loss": lambda self, loss, logits, labels: loss * torch.nan}, "NaN"),
        ({"loss": lambda self, loss, *_: loss * random.SystemRandom().random()}, "same record"),
        (
            {"_seen": [], "loss": lambda self, loss, *_: self._seen.append(1) or loss * len(self._seen)},
            "same record",
        ),
        ({"admit": lambda *_: None, "linearise": fail}, "on purpose"),
        ({"admit": lambda *_: None, "state_dict": lambda self: {}}, "only one of"),
        (
            {"admit": lambda *_: None, "state_dict": lambda self: {"n": 1}, "load_state_dict": fail},
            "dict of tensors",
        ),
        ({"__call__": lambda *_: None}, "never calls"),
    ],
)
def test_the_contract_check_tries_every_hook(hooks, breach):
    with pytest.raises(AssertionError, match=breach):
        check_defense(type("Faulty", (Defense,), {"__module__": __name__, **hooks})())


def test_the_contract_check_tells_lost_state_from_randomness():
    with pytest.raises(AssertionError, match=r"contract: it keeps state that `state_dict`"):
        check_defense(Counts())


def test_the_contract_check_configures_a_defense_before_it_protects():
    class Scales(Defense):
        _size: int | None = None

        def configure(self, training, client):
            self._size = training.batch_size
            return training

        def protect(self, update, generator):
            return {name: tensor / self._size for name, tensor in update.items()}

    check_defense(defense := Scales())
    assert defense._size is None
