"""The tables that close a run."""

from collections.abc import Sequence

from rich import box
from rich.table import Table

from fedsim.base import terminal
from fedsim.base.terminal import plain
from fedsim.display.verdicts import verdict_lines
from fedsim.report.approval import has_answers
from fedsim.report.privacy import spent
from fedsim.report.utility import beside_baseline, is_trivial, no_gain
from fedsim.report.wording import OBSERVER_NAMES, attack_name, rounds, short_id
from fedsim.store.attack_result import SERVER, AttackResult
from fedsim.store.evidence import ScoredRecord
from fedsim.store.folder import RunFolder, round_stem
from fedsim.store.results import Results

_COLUMNS = {
    "rouge1": "ROUGE\n-1",
    "rouge2": "ROUGE\n-2",
    "rougeL": "ROUGE\n-L",
    "nerr": "NERR",
    "token_recovery": "Token\nrec.",
    "token_precision": "Token\nprec.",
    "crosstalk": "Cross\ntalk",
    "exact": "Exact",
}
_MOST_ROUNDING_ERROR = 0.01
_TEXT_SHOWN = 300
_EXAMPLES_SHOWN = 12


def show_results(results: Results, folder: RunFolder, show_text: bool = False) -> None:
    """The verdicts come last. Private text stays out of logs, unless `show_text`."""
    rows, may_show_text = results.attacks, terminal.shows_text(show_text)
    recovering = [row for row in rows if row.method.reads_text and row.outcome.status != "skipped"]
    if any(row.outcome.texts for row in rows) and may_show_text:
        terminal.out.print(_examples(rows, {client.name for client in results.clients if client.synthetic}))
    if recovering:
        terminal.out.print(_scores(recovering))
    lines = [
        *_membership_lines(rows, folder),
        *_notes(rows, may_show_text),
        *_bound_lines(rows),
        *_federation_lines(results),
        *results.attendance,
    ]
    if any(row.outcome.texts for row in rows) and not may_show_text:
        lines.append("True and recovered text is in the report. --show-text prints it here too.")
    closing = ["", *verdict_lines(results, folder, may_show_text)] if has_answers(results) else []
    saved = [f"Model: {folder.model}"] if folder.model.is_dir() else []
    for line in [*lines, *closing, *saved, f"Results: {folder.results}", f"Report: {folder.report}"]:
        terminal.out.print(plain(line), soft_wrap=True)


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _title(row: AttackResult) -> str:
    marks = [f"given {' and '.join(row.method.knowledge)}"] if row.method.knowledge else []
    marks += [] if row.outcome.adaptive else ["non-adaptive"]
    marks += ["tampered model: not honest-but-curious"] if row.update.tampered else []
    marks += [] if row.update.observer == SERVER else [f"as {OBSERVER_NAMES[row.update.observer]}"]
    when = rounds(row) if row.update.summed else f"r{row.round}"
    return "\n".join([f"{short_id(row)}: {row.client} {when}", *marks])


def _scores(rows: Sequence[AttackResult]) -> Table:
    table = Table(
        title="Scores from 0 to 100, each above its (chance level)",
        box=box.SIMPLE_HEAD,
        padding=0,
        show_edge=False,
    )
    table.add_column("Attack", overflow="fold")
    for heading in _COLUMNS.values():
        table.add_column(heading, justify="right", no_wrap=True, min_width=6)
    for row in rows:
        if not row.evidence:
            state = "not scored" if row.outcome.status == "ok" else row.outcome.status
            table.add_row(plain(f"{_title(row)}\n{state}"), *["-"] * len(_COLUMNS))
            continue
        cells = [
            "-"
            if row.score(name) is None
            else f"{_number(row.score(name))}\n({_number(row.chance_of(name))})"
            for name in _COLUMNS
        ]
        table.add_row(plain(_title(row)), *map(plain, cells))
    return table


def _examples(rows: Sequence[AttackResult], synthetic: set[str]) -> Table:
    def shortened(text: str) -> str:
        return text if len(text) <= _TEXT_SHOWN else text[:_TEXT_SHOWN] + " ..."

    table = Table(title="The first record of each batch", show_lines=True)
    for heading, ratio in (("Attack", 1), ("True", 2), ("Recovered", 2)):
        table.add_column(heading, overflow="fold", ratio=ratio)
    table.expand = True
    for row in [row for row in rows if row.outcome.texts][-_EXAMPLES_SHOWN:]:
        first = next(
            iter(row.evidence.records if row.evidence else ()), ScoredRecord(truth="(no truth)", index=0)
        )
        title = _title(row) + ("\nsynthetic text" if row.client in synthetic else "")
        # A token set belongs to the whole batch, so it is paired with no record.
        recovered = first.recovered if row.score("rougeL") is not None else row.outcome.texts[0]
        title += _sureness(row, first.index if row.kind == "text" else 0)
        table.add_row(plain(title), plain(shortened(first.truth)), plain(shortened(recovered)))
    return table


def _sureness(row: AttackResult, index: int | None) -> str:
    if index is None:
        return ""
    if row.outcome.certified and row.outcome.certified[index]:
        return "\ncertified"
    return f"\nconfidence {row.outcome.confidence[index]:.2f}" if row.outcome.confidence else ""


def _membership_lines(rows: Sequence[AttackResult], folder: RunFolder) -> list[str]:
    lines = []
    for row in (row for row in rows if row.kind == "membership"):
        start, test = _title(row).replace("\n", ", "), row.membership
        if test is None:
            file = folder.reconstructions / row.id / f"{round_stem(row.stored_as, row.round)}.json"
            lines.append(f"{start}: one score a candidate, higher for a member, is in {file}")
            continue
        baselines = "".join(
            f"; {name.replace('_', ' ')} {baseline.auc:.2f}" for name, baseline in test.baselines.items()
        )
        lines.append(
            f"{start}: AUC {test.auc:.2f} ({test.auc_interval[0]:.2f} to {test.auc_interval[1]:.2f}; chance"
            f" 0.50{baselines}). Against {test.non_members} unused people, it found {test.found} of"
            f" {test.members} true ones at 1% false alarms."
        )
        if test.unlike:
            lines.append(
                f"Warning: a test that never reads the update gets an AUC of {test.blind_auc:.2f} there, so"
                " the true and the unused records differ by themselves."
            )
    return lines


def _notes(rows: Sequence[AttackResult], may_show_text: bool) -> list[str]:
    clients_by_note: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        notes = list(row.outcome.notes)
        if reason := row.outcome.reason if may_show_text else row.outcome.reason_for_a_log:
            when = f" in {rounds(row)}" if row.outcome.status == "skipped" else ""
            notes.append(f"{row.outcome.status}{when}: {reason}")
        if row.outcome.status == "ok" and row.outcome.not_allowed_for:
            notes.append(f"Non-adaptive: it did not allow for {', '.join(row.outcome.not_allowed_for)}.")
        for note in notes:
            clients_by_note.setdefault((attack_name(row), note), []).append(row.client)
    lines = [
        f"{attack} ({', '.join(dict.fromkeys(clients))}): {note}"
        for (attack, note), clients in clients_by_note.items()
    ]
    ranges = {row.attack: row.method.works_when for row in rows}
    lines += [f"Where {attack} is known to work: {conditions}" for attack, conditions in ranges.items()]
    return [*lines, "A low score shows that this attack failed, not that the text is safe."] if rows else []


def _bound_lines(rows: Sequence[AttackResult]) -> list[str]:
    lines = []
    for row in rows:
        if not (bound := row.bound) or row.embedding_error is None:
            continue
        if bound.status != "ok":
            beside = f"no bound, because {bound.reason}"
        else:
            assumed = f", assuming noise of {bound.assumed_noise:g}" if bound.assumed_noise else ""
            beside = (
                f"lower bound {bound.trace_bound:.3g} unbiased and {bound.bayes_bound:.3g} Bayesian{assumed}"
            )
        lines.append(
            f"{row.id} ({row.client} r{row.round}): embedding error {row.embedding_error:.3g}; {beside}"
        )
    return lines and [*lines, "A bound is a sensitivity score for vectors. It guarantees nothing for text."]


def _federation_lines(results: Results) -> list[str]:
    utility, lines = results.utility, []
    if utility.test is not None or utility.dev is not None:
        lines.append(
            f"Utility ({utility.metric}): dev {beside_baseline(utility, 'dev')},"
            f" test {beside_baseline(utility)}"
        )
    if is_trivial(utility):
        cause, step = (
            ("it has trained too little, or overfits", "change")
            if utility.is_perplexity
            else ("one answer for every record does as well", "raise")
        )
        lines.append(
            f"{no_gain(utility)}: {cause}. Leakage is measured all the same; to measure utility too, {step}"
            " `rounds` or the learning rate."
        )
    if results.baseline:
        lines.append(f"Without the defenses: test {beside_baseline(results.baseline)}")
    worst = max((entry.rounding_error or 0 for entry in results.rounds), default=0)
    if worst > _MOST_ROUNDING_ERROR:
        lines.append(
            f"Warning: secure aggregation's rounding changed a mean by {worst:.1%}, which hinders both"
            " training and attacks. Lower its clipping_range."
        )
    for client in results.clients:
        if client.no_guarantee:
            lines.append(f"No guarantee for {client.name}, because {client.no_guarantee}.")
        if privacy := client.privacy:
            line = f"Privacy spent by {client.name}: {spent(privacy, results.private_seed_fixed)}"
            if privacy.canaries:
                line += (
                    f"; canaries show at least {privacy.epsilon_lower_bound:.3g}, and could show up to"
                    f" {privacy.canaries.ceiling:.3g}"
                )
            lines.append(f"{line}. This claim is false." if privacy.refutation else line)
    return lines
