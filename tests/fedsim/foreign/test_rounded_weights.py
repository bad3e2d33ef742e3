"""Files of weights in half precision, or from an optimizer whose decay nobody declared."""

import copy

import pytest
import torch
from safetensors.torch import save_file
from torch.optim import SGD, Adam, AdamW

from attacks.confirm.vocabulary import Vocabulary
from attacks.token_set import TokenSet
from fedsim import AttackContext, Candidate, InputError
from fedsim.models.hub import load_tokenizer
from fedsim.store.folder import RunFolder
from fedsim.workflow.audit import AttackSettings, attack_stored
from fedsim.workflow.pair import import_pair
from tests.helpers import RECORDS, TINY, entries, model_plan, observe

FULL, HALF, BRAIN = torch.float32, torch.float16, torch.bfloat16
TOKENIZER = load_tokenizer(TINY)
BATCH = TOKENIZER([each.text for each in RECORDS[:2]], padding=True, return_tensors="pt")
TOKENS = set(BATCH.input_ids.flatten().tolist()) - set(TOKENIZER.all_special_ids)


def imported(
    folder, formats, optimizer=AdamW, lr=5e-5, decay=0.01, steps=1, start=FULL, widen=False, weight=1
):
    model = model_plan().build().to(start).float().eval()
    before = copy.deepcopy(model.state_dict())
    stepper = optimizer(model.parameters(), lr=lr, weight_decay=decay)
    for _ in range(steps):
        stepper.zero_grad()
        (weight * model(**BATCH, labels=torch.tensor([0, 1])).loss).backward()
        stepper.step()
    for name, state, dtype in zip("ab", (before, model.state_dict()), formats, strict=True):
        # A tensor that the task does not use.
        state["cls.predictions.bias"] = torch.linspace(-1, 1, 100)
        save_file(
            {key: each.to(dtype).to(FULL if widen else dtype) for key, each in state.items()}, folder / name
        )
    settings = {"batch_size": 2, "optimizer": optimizer.__name__.lower(), "lr": lr, "steps": steps}
    import_pair(folder / "a", folder / "b", TINY, folder / "run", {"task": "classification", **settings})
    return RunFolder(folder / "run")


def listed(folder):
    return set(TokenSet().reconstruct(observe(folder), AttackContext()).token_set)


def verdict(folder):
    return attack_stored(folder.path, entries(["token_set"]), AttackSettings(), False).verdicts[0].verdict


CASES = {
    "float16": ((HALF, HALF), {}),
    "bfloat16": ((BRAIN, BRAIN), {}),
    "only after": ((FULL, BRAIN), {}),
    "only before": ((HALF, FULL), {}),
    "two formats": ((HALF, BRAIN), {}),
    "widened again": ((FULL, BRAIN), {"widen": True}),
    "more decay than declared": ((HALF, HALF), {"decay": 0.1, "steps": 3}),
    "sgd with decay": ((BRAIN, BRAIN), {"optimizer": SGD, "lr": 0.1}),
    "adam with decay": ((FULL, FULL), {"optimizer": Adam, "decay": 1e-4, "steps": 5}),
    "faint steps from rounded weights": (
        (BRAIN, FULL),
        {"optimizer": SGD, "lr": 1e-4, "decay": 0, "start": BRAIN},
    ),
}


@pytest.mark.parametrize(("formats", "options"), CASES.values(), ids=CASES)
def test_exactly_the_batchs_tokens_leak(tmp_path, formats, options):
    folder = imported(tmp_path, formats, **options)
    assert listed(folder) == TOKENS
    assert verdict(folder) == "leaks"


@pytest.mark.parametrize("formats", [(HALF, HALF), (FULL, BRAIN), (BRAIN, FULL), (BRAIN, HALF)], ids=str)
def test_decay_and_rounding_alone_show_no_token(tmp_path, formats):
    folder = imported(tmp_path, formats, lr=0.1, decay=0.1, weight=0)
    assert not listed(folder)
    assert verdict(folder) == "inconclusive"


def test_confirm_rules_out_a_record_whose_rows_only_decayed(tmp_path):
    view = observe(imported(tmp_path, (FULL, BRAIN))).view()
    records = [Candidate(TOKENIZER(each.text).input_ids) for each in RECORDS]
    vocabulary = Vocabulary(view, records, 2, torch.device("cpu"))
    assert list(map(vocabulary.rules_out, records)) == [False, False, True, True]


def test_the_same_weights_in_two_formats_are_no_update(tmp_path):
    with pytest.raises(InputError, match="same weights"):
        imported(tmp_path, (FULL, HALF), decay=0, weight=0)
