"""Three of FedAttack's claims under its own attacks, on the smallest models that can test them.

python -m benchmarks.claims OUT [CLAIM]...

Each claim is a study in OUT, which a second call resumes. It prints the gaps that the claim is about.
"""

import argparse
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from scipy.stats import ttest_ind
from transformers import AutoModel, AutoTokenizer

from fedsim.store.attack_result import AttackResult
from fedsim.store.results import Results
from fedsim.study.loading import load_study
from fedsim.study.running import run_study

_TINY = "google/bert_uncased_L-2_H-128_A-2"
_BASES = {"en": "google-bert/bert-base-uncased", "zh": "google-bert/bert-base-chinese"}
_AS_PUBLISHED = {"decay": "linear", "knowledge": ["labels", "lengths"]}
_LAMP = {"name": "lamp", "language_model": _TINY, **_AS_PUBLISHED}
# The engine attacks this many captures of the same weights in one pass.
_STACK = 8
_FIXED_MODEL = {"seeds": [0], "rounds": _STACK, "capture.rounds": list(range(1, _STACK + 1))}


class Claim(NamedTuple):
    study: str
    settings: Callable[[Path], dict[str, object]]
    group: Callable[[AttackResult], str]
    metrics: tuple[str, ...]
    # In each pair, the paper has the first score higher.
    gaps: tuple[tuple[str, str], ...]


def languages(out: Path) -> dict[str, object]:
    for language, name in _BASES.items():
        if not (out / language).exists():
            AutoTokenizer.from_pretrained(name).save_pretrained(out / language)
            AutoModel.from_pretrained(name, num_hidden_layers=2).save_pretrained(out / language)
    return {
        **_FIXED_MODEL,
        "axes.setting": {each: {"language": each, "model": str(out / each)} for each in _BASES},
        "server.clients_per_round": 1,
        "max_length": 12,
        "attacks": [{"name": "dlg", **_AS_PUBLISHED}],
    }


def domains(out: Path) -> dict[str, object]:
    return {**_FIXED_MODEL, "axes.setting": {"batch 2": {"batch_size": 2}}, "attacks": [_LAMP]}


def defenses(out: Path) -> dict[str, object]:
    return {
        "model": _TINY,
        "clients": {"medical": {"path": "builtin:medical", "partition": _STACK}},
        "batch_size": 1,
        "max_length": 16,
        "rounds": 24,
        "capture.rounds": [24],
        "config": {"task": "ner", "dropout": False, "server.lr": 1e-3},
        "seeds": [0],
        "sweep": 3,
        "ranges": {"noise": [1e-3, 0.3], "prune": [0.8, 0.999]},
        "attacks": [_LAMP],
    }


def _setting(row: AttackResult) -> str:
    return str(row.setting).replace(",", " ").split()[0]


_CLAIMS = {
    "languages": Claim("claims-matching", languages, _setting, ("rouge1", "rougeL"), (("zh", "en"),)),
    "domains": Claim(
        "claims-matching",
        domains,
        lambda row: row.client,
        ("nerr",),
        (("legal", "resume"), ("resume", "medical"), ("legal", "medical")),
    ),
    "defenses": Claim(
        "defenses",
        defenses,
        _setting,
        ("rougeL",),
        tuple((other, "lora") for other in ("noise", "prune", "freeze_embeddings")),
    ),
}


def print_gaps(claim: Claim, results: Results) -> None:
    groups = defaultdict(list)
    for row in results.attacks:
        if row.outcome.status != "ok" or row.outcome.cut_short:
            raise SystemExit(f"{row.id} did not finish on {row.client}, round {row.round}.")
        groups[claim.group(row)].append(row)
    print("| Score | Higher in the paper | Lower | Gap | Welch's 95% interval |\n" + "|---" * 5 + "|")
    for metric in claim.metrics:
        for pair in claim.gaps:
            sides = [[row for row in groups[name] if row.score(metric) is not None] for name in pair]
            scores = [[row.score(metric) or 0.0 for row in side] for side in sides]
            means = list(map(statistics.fmean, scores))
            cells = (
                f"{name} {mean:.1f} ({statistics.fmean(row.chance_of(metric) or 0 for row in side):.1f}),"
                f" {len(side)} batches"
                for name, mean, side in zip(pair, means, sides, strict=True)
            )
            low, high = ttest_ind(*scores, equal_var=False).confidence_interval()
            print(f"| {metric} | {' | '.join(cells)} | {means[0] - means[1]:.1f} | {low:.1f} to {high:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("claims", nargs="*", help=f"any of {', '.join(_CLAIMS)}")
    args = parser.parse_args()
    if unknown := set(args.claims) - set(_CLAIMS):
        parser.error(f"there is no claim {min(unknown)}")
    out = args.out.absolute()
    for name in args.claims or _CLAIMS:
        claim = _CLAIMS[name]
        run_study(load_study(claim.study, "cpu", list(claim.settings(out).items())), out / name, resume=True)
        print_gaps(claim, Results.load(out / name / "results.json"))


if __name__ == "__main__":
    main()
