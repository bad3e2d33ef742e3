"""The report's sentences and tables, from results.json."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fedsim.store.attack_result import CLIENT, RELEASED, SERVER, AttackResult
from fedsim.store.results import Results

OBSERVER_NAMES = {SERVER: "the server", CLIENT: "a fellow client", RELEASED: "anyone with the model"}
_OBSERVERS_SEE = {
    SERVER: "The server follows the protocol and keeps the updates that it is sent. It knows the model and"
    " which defenses run.",
    CLIENT: "A fellow client keeps each round's global model, and takes its own share out of the change.",
    RELEASED: "Anyone with the released model has the public model that it began as, too.",
}
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


class AttackSummary(NamedTuple):
    name: str
    outcome: str
    control: str
    works_when: str
    notes: list[str]


def number(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def either(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}" if len(names) > 1 else names[0]


def rounds(row: AttackResult) -> str:
    """Such as: round 3, or rounds 1 to 30."""
    first = min(row.outcome.pooled_rounds or [1]) if row.update.summed else row.round
    return f"round {row.round}" if first == row.round else f"rounds {first} to {row.round}"


def short_id(row: AttackResult) -> str:
    """The id of any but a plain attempt also spells out its observer and its rounds."""
    return row.id if row.update.observer == SERVER and not row.update.summed else row.attack


def attack_name(row: AttackResult) -> str:
    observer = "" if row.update.observer == SERVER else f", as {OBSERVER_NAMES[row.update.observer]}"
    return f"{short_id(row)}{observer}{' (tampered model)' if row.update.tampered else ''}"


def update_facts(rows: Sequence[AttackResult], client: str) -> list[str]:
    """What the client's attacked updates were, and what an attack got wrong about them."""
    client_rows = [row for row in rows if client in row.update.contributors and row.update.observer == SERVER]
    client_rows = [row for row in client_rows if not row.update.summed]
    if not client_rows:
        return []

    def spread(values: Sequence[int], noun: str) -> str:
        low, high = min(values), max(values)
        return f"{low:,} to {high:,} {noun}s" if low != high else f"{low:,} {noun}{'' if low == 1 else 's'}"

    updates, sizes = [row.update for row in client_rows], [row.size for row in client_rows if row.size]
    sentence = f"An update came from {spread([each.local_steps for each in updates], 'local step')}"
    if optimizer := updates[0].optimizer:
        sentence += f" of {_OPTIMIZERS.get(optimizer, optimizer)}"
    if counts := [each.true_records for each in sizes if each.true_records is not None]:
        sentence += f" and held {spread(counts, 'record')}"
    if max(shared := [len(each.contributors) for each in updates]) > 1:
        sentence += f", from {spread(shared, 'client')} together"
    misjudged = {
        row.attack: f"{row.attack} counted {returned:,} records, not {row.size.true_records:,}."
        for row in client_rows
        if row.size and row.text and (returned := row.text.returned_records)
        if returned not in (row.size.true_records, row.size.record_uses)
    }
    return [f"{sentence}. Defenses: {', '.join(updates[0].defenses) or 'none'}.", *misjudged.values()]


def assumptions(results: Results) -> list[str]:
    rows, config = results.attacks, results.config
    observers = {row.update.observer for row in rows}
    lines = [sentence for observer, sentence in _OBSERVERS_SEE.items() if observer in observers]
    if tampering := sorted({row.attack for row in rows if row.update.tampered}):
        lines.append(
            f"For {', '.join(tampering)}, the server also changed the model that it sent. That lies outside"
            " the honest-but-curious setting."
        )
    for attack, given in sorted({(row.attack, granted) for row in rows for granted in row.method.knowledge}):
        lines.append(
            f"{attack} was given candidates to test: true records among unused ones, shuffled and unmarked. A"
            " real attacker would need to have, or to guess, the record that it asks about."
            if given == "candidates"
            else f"{attack} was given the true {given}, which a real attacker would have to infer."
        )
    if "rounds" in config and not results.study:
        lines.append(
            f"The clients trained {config['model']} for {config['task']} in batches of"
            f" {config['batch_size']}, with dropout {'on' if config['dropout'] else 'off'}, and sent"
            f" {config['upload']}. Rounds trained: {config['rounds']}."
        )
    if synthetic := {client.name for client in results.clients if client.synthetic}:
        lines.append(f"The text of {len(synthetic)} of the clients is synthetic.")
    return lines


def attack_summaries(rows: Sequence[AttackResult]) -> list[AttackSummary]:
    by_attack = defaultdict(list)
    for row in rows:
        by_attack[attack_name(row)].append(row)
    summaries = []
    for name, attack_rows in by_attack.items():
        controls = [row.control for row in attack_rows if row.control]
        outcomes = {
            "found a leak in": sum(bool(row.leak) for row in attack_rows),
            "found none in": sum(bool(row.evidence) and not row.leak for row in attack_rows),
            "was not scored in": sum(
                row.outcome.status == "ok" and not row.evidence and not row.leak for row in attack_rows
            ),
            "did not apply to": sum(row.outcome.status == "not_applicable" for row in attack_rows),
            "was skipped on": sum(row.outcome.status == "skipped" for row in attack_rows),
            "crashed on": sum(row.outcome.status == "failed" for row in attack_rows),
        }
        undefended = f"found a leak in {sum(bool(each.leak) for each in controls)} of {len(controls)}"
        untried = "not tried" if any(row.update.defenses for row in attack_rows) else "no defense ran"
        summaries.append(
            AttackSummary(
                name=name,
                outcome=", ".join(
                    f"{what} {count} of {len(attack_rows)}" for what, count in outcomes.items() if count
                ),
                control=undefended if controls else untried,
                works_when=attack_rows[0].method.works_when,
                notes=list(
                    dict.fromkeys(
                        note
                        for row in attack_rows
                        for note in (*row.outcome.notes, row.outcome.reason)
                        if note
                    )
                ),
            )
        )
    return summaries
