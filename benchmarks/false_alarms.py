"""How often a verdict says `leaks` although the update carries no signal.

python -m benchmarks.false_alarms [--trials 200]

Batches are drawn and scored as in a run. The attacks know the client's records and never read the update.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from fedsim.attack.candidates import draw_grant
from fedsim.attack.contract import TINY_MODEL
from fedsim.data.records import Record
from fedsim.data.synthetic import generate
from fedsim.decision.decide import decide
from fedsim.decision.leaks import mark_leaks
from fedsim.models import Tokenizer
from fedsim.models.hub import load_tokenizer
from fedsim.scoring.results import result_of, with_evidence
from fedsim.store.attempts import Attempt
from fedsim.store.truth import TrueRecord, Truth

_MAX_LENGTH = 32
_OUTCOME = {
    **{"attack": "guess", "options": {}, "seed": 0, "works_when": "", "client": "a", "contributors": ["a"]},
    **{
        "round": 1,
        "defenses": [],
        "tampered": False,
        "knowledge": [],
        "adaptive": True,
        "not_allowed_for": [],
    },
    **{"status": "ok", "seconds": 0, "knows_no_records": False, "max_length": _MAX_LENGTH},
}


def _templated(count: int) -> list[Record]:
    return generate("medical", "en").train[:count]


# The client's records, and how many of them an update holds.
SETTINGS: dict[str, tuple[Callable[[], Sequence[Record]], int]] = {
    "30 copies among 100, batch 4": (lambda: [Record("no complaints")] * 30 + _templated(70), 4),
    "30 copies among 100, batch 1": (lambda: [Record("no complaints")] * 30 + _templated(70), 1),
    "300 templated, batch 1": (lambda: _templated(300), 1),
    "300 templated, batch 8": (lambda: _templated(300), 8),
    "100 templated, an epoch of 80": (lambda: _templated(100), 80),
    "6 records, batch 2": (lambda: _templated(6), 2),
}


def verdicts(setting: str, trials: int) -> list[str]:
    make, batch = SETTINGS[setting]
    tokenizer = load_tokenizer(TINY_MODEL)
    encoded = tokenizer([each.text for each in make()], truncation=True, max_length=_MAX_LENGTH)["input_ids"]
    records = [
        TrueRecord(text="", ids=ids, labels=[], spans=[], place=place) for place, ids in enumerate(encoded)
    ]
    return [_verdict(records, batch, tokenizer, np.random.default_rng(seed)) for seed in range(trials)]


def _verdict(
    records: Sequence[TrueRecord], batch: int, tokenizer: Tokenizer, rng: np.random.Generator
) -> str:
    shuffled = [records[place] for place in rng.permutation(len(records))]
    truth = Truth(
        batches=[shuffled[:batch]],
        others=shuffled[batch:],
        chance_batches=[[each.ids for each in shuffled[batch:][:batch]]],
    )
    copies = Counter(tuple(each.ids) for each in records)
    likeliest = [list(ids) for ids, _ in copies.most_common(batch)]
    candidates = [each.ids for each in draw_grant([[truth]], _MAX_LENGTH, per_token=False).candidates]
    # It favours common and long records, and is noisy.
    scores = [copies[tuple(ids)] + len(ids) / 10 + rng.normal() for ids in candidates]
    outputs: list[dict[str, object]] = [
        {"ids": likeliest},
        {"token_set": [token for ids in likeliest for token in ids]},
        # It declares what fedsim's own test of membership does.
        {"candidates": candidates, "scores": scores, "tests_membership": True, "knows_no_records": True},
    ]
    attempts = [Attempt.model_validate({**_OUTCOME, **output}) for output in outputs]
    results = [with_evidence(result_of(each, "guess"), each, [[truth]], tokenizer) for each in attempts]
    return decide(mark_leaks(results)).answer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    trials = parser.parse_args().trials
    for setting in SETTINGS:
        print(f"{setting}: {verdicts(setting, trials).count('leaks')} of {trials} say leaks", flush=True)


if __name__ == "__main__":
    main()
