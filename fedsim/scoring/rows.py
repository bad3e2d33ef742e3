"""The rows of results.json: each stored attempt with its scores."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from fedsim.base.files import read_json
from fedsim.models import Tokenizer
from fedsim.models.hub import load_tokenizer
from fedsim.scoring.embedding import embedding_error, word_table
from fedsim.scoring.scores import Scorer, unscored
from fedsim.scoring.verdict import leak_in
from fedsim.store.attempts import Attempt, stored_attempts
from fedsim.store.captures import MODEL_FOLDER, MODEL_PLAN
from fedsim.store.folder import RunFolder
from fedsim.store.truth import read_truth

Row = dict[str, Any]
# Raise it when a score changes its meaning, so that stored rows are scored anew.
_SCORING_VERSION = 1
_CONTROL_SCORES = ("rougeL", "nerr", "token_recovery", "token_precision")


class RowMaker:
    """Scores only what has changed since `earlier`, the results as they were last written."""

    def __init__(self, folder: RunFolder, earlier: dict[str, Any]) -> None:
        self.folder = folder
        known = [*earlier.get("attacks", []), *earlier.get("controls", [])]
        self._known = {row["scored_from"]: row for row in known if "scored_from" in row}

    def attacks_and_controls(self) -> tuple[list[Row], list[Row]]:
        attacks, controls = self._rows(self.folder), self._rows(self.folder.control)
        for row in controls:
            row |= {"records": [], "texts": []}
        by_task = {_task(row, row["client"]): row for row in controls}
        for row in attacks:
            own = [by_task.get(_task(row, name)) for name in row["contributors"]]
            row["control"] = _control([each for each in own if each]) if all(own) else None
        return attacks, controls

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(str((self.folder.captures / MODEL_FOLDER).absolute()))

    @cached_property
    def _run_id(self) -> bytes:
        return str(read_json(self.folder.captures / MODEL_FOLDER / MODEL_PLAN).get("run_id")).encode()

    def _rows(self, folder: RunFolder) -> list[Row]:
        rows = []
        for name, attempt in stored_attempts(folder):
            stated = attempt.model_dump(mode="json", exclude={"ids", "token_set", "max_length", "queued"})
            kind = None if attempt.status != "ok" else "text" if attempt.token_set is None else "tokens"
            digest = self._digest(folder, attempt)
            row = self._known.get(digest) or self._scores(folder, attempt)
            rows.append({**row, "id": name, **stated, "kind": kind, "scored_from": digest})
            rows[-1]["leak"] = leak_in(rows[-1])
        return rows

    def _digest(self, folder: RunFolder, attempt: Attempt) -> str:
        found = [
            _SCORING_VERSION,
            folder == self.folder,
            attempt.status,
            attempt.ids,
            attempt.token_set,
            attempt.max_length,
        ]
        digest = hashlib.sha256(json.dumps(found).encode())
        truths = (folder.truth(name, attempt.round) for name in attempt.contributors)
        for file in (*truths, folder.bound(attempt.client, attempt.round)):
            # Without the run's id, two runs of one config have equal rows.
            digest.update(file.read_bytes().replace(self._run_id, b"") if file.exists() else b"-")
        return digest.hexdigest()[:16]

    def _scores(self, folder: RunFolder, attempt: Attempt) -> Row:
        truth, file = (
            read_truth(folder, attempt.contributors, attempt.round),
            folder.bound(attempt.client, attempt.round),
        )
        blank = {
            "scored": False,
            **unscored(),
            "bound": read_json(file) if file.exists() else None,
            "embedding_error": None,
        }
        if truth and not truth.records:
            return {**blank, "tokens": 0}
        if truth is None or attempt.status != "ok":
            return blank
        scorer = Scorer(truth, self._tokenizer, attempt.max_length)
        if attempt.token_set is not None:
            return {**blank, "scored": True, **scorer.score_token_set(attempt.token_set)}
        row = {**blank, "scored": True, **scorer.score_records(attempt.ids or [])}
        if blank["bound"]:
            table = word_table(folder, attempt.client, attempt.round)
            row["embedding_error"] = embedding_error(
                table, scorer.paired_ids(attempt.ids or [], row["records"])
            )
        return row


def _task(row: Row, client: str) -> str:
    return json.dumps([row["attack"], row["options"], row["seed"], client, row["round"]], sort_keys=True)


def _control(rows: Sequence[Row]) -> Row:
    """For an aggregate: the weakest leak and the mean scores of its contributors' own updates."""
    means = {}
    for score in _CONTROL_SCORES:
        values = [row[score] for row in rows if row[score] is not None]
        means[score] = sum(values) / len(values) if values else None
    return {"leak": min((row["leak"] for row in rows), key=[None, "tokens", "text"].index), **means}
