"""results.json: built from what the run folder holds, so that it can be built again."""

import platform
from importlib import metadata
from typing import Any

from fedsim.attack.observation import CaptureFolder
from fedsim.models import Tokenizer
from fedsim.scoring.scores import Scorer, unscored
from fedsim.store.attempts import Attempt, stored_attempts
from fedsim.store.files import FORMAT, read_json, write_json
from fedsim.store.folder import RunFolder
from fedsim.store.truth import read_truth

_PACKAGES = ("fedsim", "flwr", "ray", "torch", "transformers", "peft", "opacus")


def versions() -> dict[str, str | None]:
    def version(package: str) -> str | None:
        try:
            return metadata.version(package)
        except metadata.PackageNotFoundError:
            return None

    return {"python": platform.python_version(), **{package: version(package) for package in _PACKAGES}}


def update_results(folder: RunFolder, **fields: Any) -> dict[str, Any]:
    """Change the given fields, score every stored attempt, and write the file."""
    blank = {
        "status": "complete",
        "error": None,
        "config": {},
        "versions": versions(),
        "utility": {"metric": None, "value": None},
    }
    earlier = read_json(folder.results) if folder.results.exists() else {}
    results = {**blank, **earlier, **fields, "attacks": _attack_rows(folder)}
    write_json(folder.results, results, indent=1)
    return {"format": FORMAT, **results}


def _attack_rows(folder: RunFolder) -> list[dict[str, Any]]:
    attempts = stored_attempts(folder)
    tokenizer = CaptureFolder(folder.captures).tokenizer if attempts else None
    return [
        {
            "id": name,
            **attempt.model_dump(mode="json", exclude={"ids", "token_set", "max_length"}),
            **_scores(attempt, folder, tokenizer),
        }
        for name, attempt in attempts
    ]


def _scores(attempt: Attempt, folder: RunFolder, tokenizer: Tokenizer) -> dict[str, Any]:
    truth = read_truth(folder, attempt.contributors, attempt.round)
    if truth is None or attempt.status != "ok" or not truth.records:
        return {"scored": False, **unscored()}
    scorer = Scorer(truth, tokenizer, attempt.max_length)
    if attempt.token_set is not None:
        return {"scored": True, **scorer.score_token_set(attempt.token_set)}
    return {"scored": True, **scorer.score_records(attempt.ids or [])}
