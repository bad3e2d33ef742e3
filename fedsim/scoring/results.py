"""From each stored attempt and the truth to an AttackResult."""

import glob
import hashlib
import json
import statistics
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from fedsim.base.files import read_json
from fedsim.config.validation import validate
from fedsim.decision.leaks import mark_leaks
from fedsim.models import Tokenizer
from fedsim.models.hub import load_tokenizer
from fedsim.scoring.embedding import embedding_error, word_table
from fedsim.scoring.extraction import score_extraction
from fedsim.scoring.membership import score_linking, score_membership
from fedsim.scoring.rewritten import score_rewritten
from fedsim.scoring.scores import Scorer
from fedsim.store.attack_result import SERVER, AttackResult, Bound, Control, Method, Outcome, Size, Update
from fedsim.store.attempts import Attempt, stored_attempts
from fedsim.store.attendance import truths_behind
from fedsim.store.captures import MODEL_FOLDER, MODEL_PLAN, WEIGHTS_FOLDER
from fedsim.store.evidence import Evidence
from fedsim.store.folder import RunFolder
from fedsim.store.results import Results
from fedsim.store.truth import Truth

# Raise it when a score changes its meaning, so that stored rows are scored anew.
_SCORING_VERSION = 5
_SCORED = {
    "status",
    "ids",
    "token_set",
    "read_back",
    "max_length",
    "certified",
    "scores",
    "baselines",
    "candidates",
    "lineups",
    "prompts",
    "completions",
    "base_completions",
}
_CONTROL_SCORES = ("rougeL", "nerr", "token_recovery", "token_precision", "auc", "tpr_at_1pct_fpr")
# The fields of a result that come from the truth.
_FROM_TRUTH = ("size", "evidence", "linking", "bound", "embedding_error")


class FolderScorer:
    """Scores only what has changed since `earlier`, the results as they were last written."""

    def __init__(self, folder: RunFolder, earlier: Results) -> None:
        self.folder = folder
        self._errors = {
            _task(result, result.stored_as or result.client): result.embedding_error
            for result in earlier.attacks
            if result.embedding_error is not None
        }
        self._known = {each.scored_from: each for each in (*earlier.attacks, *earlier.controls)}

    def attacks_and_controls(self) -> tuple[list[AttackResult], list[AttackResult]]:
        controls = list(map(_without_text, self._results(self.folder.control)))
        controls = [each for each in controls if each.outcome.status != "skipped"]
        by_task, attacks = {_task(each, each.client): each for each in controls}, []
        # A sum has no control of its own. The client's first captured round shows that the attack works.
        for each in sorted(controls, key=lambda each: -each.round):
            if each.size and each.size.tokens:
                by_task[_task(each, each.client, any_round=True)] = each
        for result in self._results(self.folder):
            tasks = [_task(result, name, result.update.summed) for name in result.update.contributors]
            control = (
                self._control([by_task[task] for task in tasks]) if by_task.keys() >= set(tasks) else None
            )
            attacks.append(result.model_copy(update={"control": control}))
        attacks.sort(key=lambda each: (each.outcome.status == "skipped", each.update.observer != SERVER))
        names = given_names(self.folder, {name for result in attacks for name in result.update.contributors})
        return [_renamed(each, names) for each in attacks], [_renamed(each, names) for each in controls]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(str((self.folder.captures / MODEL_FOLDER).absolute()))

    @cached_property
    def _run_id(self) -> bytes:
        return str(read_json(self.folder.captures / MODEL_FOLDER / MODEL_PLAN).get("run_id")).encode()

    def _results(self, folder: RunFolder) -> list[AttackResult]:
        results = []
        for name, attempt in stored_attempts(folder):
            result = result_of(attempt, name).model_copy(
                update={"scored_from": self._digest(folder, attempt)}
            )
            if known := self._known.get(result.scored_from):
                results.append(
                    result.model_copy(update={field: getattr(known, field) for field in _FROM_TRUTH})
                )
            else:
                results.append(self._scored(result, attempt, folder))
        return mark_leaks(results)

    def _digest(self, folder: RunFolder, attempt: Attempt) -> str:
        digest = hashlib.sha256(f"{_SCORING_VERSION} {folder == self.folder}".encode())
        digest.update(attempt.model_dump_json(include=_SCORED).encode())
        rounds, names = attempt.pooled_rounds or [attempt.round], attempt.contributors
        truths = [folder.truth(name, number) for name in names for number in rounds]
        if attempt.summed:
            truths += [folder.participation(name, number) for name in names for number in rounds]
            truths += map(folder.holdings, names)
        for file in (*truths, *map(folder.seen, names), folder.bound(attempt.client, attempt.round)):
            # Without the run's id, two runs of one config have equal rows.
            digest.update(file.read_bytes().replace(self._run_id, b"") if file.exists() else b"-")
        return digest.hexdigest()[:16]

    def _scored(self, result: AttackResult, attempt: Attempt, folder: RunFolder) -> AttackResult:
        rounds, file = attempt.pooled_rounds or [attempt.round], folder.bound(attempt.client, attempt.round)
        if truths := truths_behind(folder, attempt.contributors, rounds, attempt.summed):
            result = with_evidence(result, attempt, truths, self._tokenizer)
        # A bound is one of a reply as it arrived.
        if not file.exists() or attempt.summed or attempt.observer != SERVER:
            return result
        error = self._embedding_error(result, attempt, truths[-1]) if truths and result.text else None
        bound = validate(Bound, read_json(file), str(file))
        return result.model_copy(update={"bound": bound, "embedding_error": error})

    def _embedding_error(self, result: AttackResult, attempt: Attempt, truths: list[Truth]) -> float | None:
        assert result.text
        # A study may have deleted the weights since, and the error depends on no rule of scoring.
        if not any(self.folder.captures.glob(f"{WEIGHTS_FOLDER}/*")):
            return self._errors.get(_task(result, attempt.client))
        scorer = Scorer(truths, self._tokenizer, attempt.max_length)
        table = word_table(self.folder, attempt.client, attempt.round)
        return embedding_error(table, scorer.paired_ids(attempt.ids or [], result.text.records))

    def _control(self, results: Sequence[AttackResult]) -> Control:
        known = {
            name: [value for each in results if (value := each.score(name)) is not None]
            for name in _CONTROL_SCORES
        }
        files = [self.folder.control.claim(each.client, each.round) for each in results]
        p_values = [each.evidence.p_value if each.evidence else None for each in results]
        return Control(
            leak=min((each.leak for each in results), key=[None, "membership", "tokens", "text"].index),
            p_value=max(1.0 if p_value is None else p_value for p_value in p_values),
            false_claim=next(
                filter(None, (read_json(file)["fault"] for file in files if file.exists())), None
            ),
            **{name: statistics.fmean(values) if values else None for name, values in known.items()},
        )


def given_names(folder: RunFolder, clients: Collection[str]) -> dict[str, str]:
    """The names that another app gave its clients. Only those clients have a file of seen records."""
    given = {}
    for client in (client for client in sorted(set(clients)) if folder.seen(client).exists()):
        files = folder.truth(client, 1).parent.glob(f"{glob.escape(client)}-r*.json")
        if name := next((Truth.load(file).client_name for file in files), None):
            given[client] = name
    uses = Counter(given.values())
    return {client: name if uses[name] == 1 else f"{name} ({client})" for client, name in given.items()}


def result_of(attempt: Attempt, name: str) -> AttackResult:
    """Without evidence. `name` is that of the attempt's folder."""
    method, update, outcome = (
        {field: getattr(attempt, field) for field in part.model_fields} for part in (Method, Update, Outcome)
    )
    return AttackResult(
        id=name,
        method=Method(**method),
        update=Update(**update),
        outcome=Outcome(**outcome),
        kind=attempt.kind,
        stored_as=attempt.client,
    )


def with_evidence(
    result: AttackResult, attempt: Attempt, truths: Sequence[Sequence[Truth]], tokenizer: Tokenizer
) -> AttackResult:
    """`truths` has, for each round that the attempt pools, one entry a contributor."""
    records = [(index, record) for index, truth in enumerate(truths[-1]) for record in truth.records]
    size = Size(
        tokens=sum(len(record.as_trained.ids) for _, record in records),
        true_records=len({(index, record.key) for index, record in records}),
        record_uses=len(records),
    )
    evidence: Evidence | None = None
    linking, certified = None, attempt.certified or []
    if records and attempt.kind == "membership":
        evidence = score_membership(attempt, truths, tokenizer)
        linking = evidence and score_linking(attempt.lineups, truths)
    elif attempt.kind == "extraction":
        evidence = score_extraction(attempt, truths, tokenizer)
    elif attempt.kind and any(record.rewritten for _, record in records):
        evidence = score_rewritten(attempt, truths[-1], tokenizer)
    elif records and attempt.kind:
        scorer = Scorer(truths[-1], tokenizer, attempt.max_length)
        if attempt.token_set is None:
            evidence = scorer.score_records(attempt.ids or [], certified)
        else:
            evidence = scorer.score_token_set(attempt.token_set, any(certified))
    return result.model_copy(update={"size": size, "evidence": evidence, "linking": linking})


def _without_text(result: AttackResult) -> AttackResult:
    """A control's records are those of the attack that it stands beside."""
    evidence = result.evidence and result.evidence.model_copy(update={"records": []})
    return result.model_copy(
        update={"evidence": evidence, "outcome": result.outcome.model_copy(update={"texts": []})}
    )


def _renamed(result: AttackResult, names: Mapping[str, str]) -> AttackResult:
    if names.keys().isdisjoint(result.update.contributors):
        return result
    contributors = [names.get(name, name) for name in result.update.contributors]
    update = result.update.model_copy(update={"contributors": contributors, "client": "+".join(contributors)})
    return result.model_copy(update={"update": update})


def _task(result: AttackResult, client: str, any_round: bool = False) -> str:
    method, round_number = result.method, None if any_round else result.round
    return json.dumps([method.attack, method.options, method.seed, client, round_number], sort_keys=True)
