"""The rows of results.json: each stored attempt with its scores."""

import glob
import hashlib
import json
import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cached_property

from fedsim.base.files import read_json
from fedsim.config.validation import validate
from fedsim.models import Tokenizer
from fedsim.models.hub import load_tokenizer
from fedsim.scoring.embedding import embedding_error, word_table
from fedsim.scoring.leaks import mark_leaks
from fedsim.scoring.membership import score_membership
from fedsim.scoring.scores import Scorer
from fedsim.store.attempts import Attempt, stored_attempts
from fedsim.store.captures import MODEL_FOLDER, MODEL_PLAN, WEIGHTS_FOLDER
from fedsim.store.folder import RunFolder
from fedsim.store.results import Results
from fedsim.store.rows import Bound, Control, Marking, Outcome, Row
from fedsim.store.truth import Truth, read_truths

# Raise it when a score changes its meaning, so that stored rows are scored anew.
_SCORING_VERSION = 3
_SCORED = {
    "status",
    "ids",
    "token_set",
    "max_length",
    "certified",
    "scores",
    "baselines",
    "candidates",
    "lineups",
}
_CONTROL_SCORES = ("rougeL", "nerr", "token_recovery", "token_precision", "auc", "tpr_at_1pct_fpr")


class RowMaker:
    """Scores only what has changed since `earlier`, the results as they were last written."""

    def __init__(self, folder: RunFolder, earlier: Results) -> None:
        self.folder = folder
        self._errors = {
            _task(row, row.stored_as or row.client): row.embedding_error for row in earlier.attacks
        }
        self._known: dict[str, Marking] = {
            row.scored_from: row for row in (*earlier.attacks, *earlier.controls)
        }

    def attacks_and_controls(self) -> tuple[list[Row], list[Row]]:
        attacks, controls = self._rows(self.folder), self._rows(self.folder.control)
        for row in controls:
            row.records, row.texts = [], []
        by_task = {_task(row, row.client): row for row in controls}
        for row in attacks:
            own = [by_task.get(_task(row, name)) for name in row.contributors]
            row.control = self._control([each for each in own if each]) if all(own) else None
        names = self._given_names({name for row in attacks for name in row.contributors})
        for row in (row for row in (*attacks, *controls) if not names.keys().isdisjoint(row.contributors)):
            row.contributors = [names.get(name, name) for name in row.contributors]
            row.client = "+".join(row.contributors)
        return attacks, controls

    def _given_names(self, clients: Collection[str]) -> dict[str, str]:
        """Only clients of someone else's app have one. They are those with a file of seen records."""
        given = {}
        for client in (client for client in sorted(clients) if self.folder.seen(client).exists()):
            files = self.folder.truth(client, 1).parent.glob(f"{glob.escape(client)}-r*.json")
            if name := next((Truth.load(file).client_name for file in files), None):
                given[client] = name
        uses = Counter(given.values())
        return {client: name if uses[name] == 1 else f"{name} ({client})" for client, name in given.items()}

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(str((self.folder.captures / MODEL_FOLDER).absolute()))

    @cached_property
    def _run_id(self) -> bytes:
        return str(read_json(self.folder.captures / MODEL_FOLDER / MODEL_PLAN).get("run_id")).encode()

    def _rows(self, folder: RunFolder) -> list[Row]:
        rows = []
        for name, attempt in stored_attempts(folder):
            digest = self._digest(folder, attempt)
            marking = self._known.get(digest) or self._marking(folder, attempt)
            rows.append(
                Row(
                    **{field: getattr(attempt, field) for field in Outcome.model_fields},
                    **{field: getattr(marking, field) for field in Marking.model_fields},
                    id=name,
                    stored_as=attempt.client,
                    kind=attempt.kind,
                    scored_from=digest,
                )
            )
        mark_leaks(rows)
        return rows

    def _digest(self, folder: RunFolder, attempt: Attempt) -> str:
        digest = hashlib.sha256(f"{_SCORING_VERSION} {folder == self.folder}".encode())
        digest.update(attempt.model_dump_json(include=_SCORED).encode())
        rounds, names = attempt.pooled_rounds or [attempt.round], attempt.contributors
        truths = (folder.truth(name, number) for name in names for number in rounds)
        for file in (*truths, *map(folder.seen, names), folder.bound(attempt.client, attempt.round)):
            # Without the run's id, two runs of one config have equal rows.
            digest.update(file.read_bytes().replace(self._run_id, b"") if file.exists() else b"-")
        return digest.hexdigest()[:16]

    def _marking(self, folder: RunFolder, attempt: Attempt) -> Marking:
        rounds = attempt.pooled_rounds or [attempt.round]
        truths = [parts for number in rounds if (parts := read_truths(folder, attempt.contributors, number))]
        file, marking = folder.bound(attempt.client, attempt.round), Marking()
        if len(truths) == len(rounds):
            records = [record for part in truths[-1] for record in part.records]
            if records and attempt.kind:
                marking = self._scores(folder, attempt, truths, with_error=file.exists())
            marking.tokens, marking.true_records = sum(len(record.ids) for record in records), len(records)
        marking.bound = validate(Bound, read_json(file), str(file)) if file.exists() else None
        return marking

    def _scores(
        self, folder: RunFolder, attempt: Attempt, truths: list[list[Truth]], with_error: bool
    ) -> Marking:
        if attempt.kind == "membership":
            return score_membership(attempt, truths, self._tokenizer)
        scorer, certified = Scorer(truths[-1], self._tokenizer, attempt.max_length), attempt.certified or []
        if attempt.token_set is not None:
            return scorer.score_token_set(attempt.token_set, any(certified))
        marking = scorer.score_records(attempt.ids or [], certified)
        # A study may have deleted the weights since, and the error depends on no rule of scoring.
        if with_error and not any(folder.captures.glob(f"{WEIGHTS_FOLDER}/*")):
            marking.embedding_error = self._errors.get(_task(attempt, attempt.client))
        elif with_error:
            table = word_table(folder, attempt.client, attempt.round)
            marking.embedding_error = embedding_error(
                table, scorer.paired_ids(attempt.ids or [], marking.records)
            )
        return marking

    def _control(self, rows: Sequence[Row]) -> Control:
        known = {
            name: [value for row in rows if (value := row.score(name)) is not None]
            for name in _CONTROL_SCORES
        }
        files = [self.folder.control.claim(row.client, row.round) for row in rows]
        return Control(
            leak=min((row.leak for row in rows), key=[None, "membership", "tokens", "text"].index),
            p_value=max(row.p_value if row.p_value is not None else 1.0 for row in rows),
            false_claim=next(
                filter(None, (read_json(file)["fault"] for file in files if file.exists())), None
            ),
            **{name: statistics.fmean(values) if values else None for name, values in known.items()},
        )


def _task(row: Outcome, client: str) -> str:
    return json.dumps([row.attack, row.options, row.seed, client, row.round], sort_keys=True)
