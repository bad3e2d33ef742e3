"""The report's sentences and tables, from results.json."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fedsim.store.results import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, Answer, Results, Verdict
from fedsim.store.rows import Row

_UTILITY_NAMES = {"f1": "entity F1", "micro_f1": "micro-F1", "accuracy": "accuracy"}
_OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}


class AttackSummary(NamedTuple):
    name: str
    outcome: str
    control: str
    works_when: str
    notes: list[str]


def number(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def headline(verdicts: Sequence[Verdict]) -> str:
    def clients(answer: Answer, leak: str | None = None) -> str:
        count = sum((each.verdict, each.leak) == (answer, leak) for each in verdicts)
        return f"{count} of {len(verdicts)} client{'s' * (len(verdicts) != 1)}" if count else ""

    sentences = {
        "The server can read private text from the updates of {}.": clients(LEAKS, "text"),
        "The server can read private words from the updates of {}.": clients(LEAKS, "tokens"),
        "The server can confirm which records were used by {}.": clients(LEAKS, "membership"),
        "For {}, the test is inconclusive and shows nothing either way.": clients(INCONCLUSIVE),
        "For {}, these attacks found no leak. A stronger one still might.": clients(NO_LEAK_FOUND),
    }
    return " ".join(text.format(whom) for text, whom in sentences.items() if whom) or "Nothing was attacked."


def update_facts(rows: Sequence[Row], client: str) -> list[str]:
    """What the client's attacked updates were, and what an attack got wrong about them."""
    own = [row for row in rows if client in row.contributors]
    if not own:
        return []

    def spread(values: Sequence[int], noun: str) -> str:
        low, high = min(values), max(values)
        return f"{low:,}{f' to {high:,}' * (low != high)} {noun}{'s' * (high != 1)}"

    optimizer, counts = own[0].optimizer, [row.true_records for row in own if row.true_records is not None]
    steps = spread([row.local_steps for row in own], "local step")
    sentence = f"An update came from {steps}" + (
        f" of {_OPTIMIZERS.get(optimizer, optimizer)}" if optimizer else ""
    )
    sentence += f" and held {spread(counts, 'record')}" if counts else ""
    shared = [len(row.contributors) for row in own]
    sentence += f", from {spread(shared, 'client')} together" * (max(shared) > 1)
    misjudged = {
        row.attack: f"{row.attack} counted {row.returned_records:,} records, not {row.true_records:,}."
        for row in own
        if row.returned_records and row.returned_records != row.true_records
    }
    return [f"{sentence}. Defenses: {', '.join(own[0].defenses) or 'none'}.", *misjudged.values()]


def assumptions(results: Results) -> list[str]:
    rows, config = results.attacks, results.config
    lines = [
        "The server follows the protocol and keeps the updates that it is sent. It knows the model and which"
        " defenses run."
    ]
    if tampering := sorted({row.attack for row in rows if row.tampered}):
        lines.append(
            f"For {', '.join(tampering)}, the server also changed the model that it sent. That lies outside"
            " the honest-but-curious setting."
        )
    for attack, given in sorted({(row.attack, each) for row in rows for each in row.knowledge}):
        lines.append(
            f"{attack} was given candidates to test: true records among unused ones, shuffled and unmarked. A"
            " real server would need to have, or to guess, the record that it asks about."
            if given == "candidates"
            else f"{attack} was given the true {given}, which a real server would have to infer."
        )
    if config and not results.study:
        rounds = ", ".join(map(str, config["capture"]["rounds"])) or "none"
        lines.append(
            f"The clients trained {config['model']} for {config['task']} in batches of"
            f" {config['batch_size']}, with dropout {'on' if config['dropout'] else 'off'}, and sent"
            f" {config['upload']}. Rounds trained: {config['rounds']}. Rounds attacked: {rounds}."
        )
    if synthetic := {client.name for client in results.clients if client.synthetic}:
        lines.append(f"The text of {len(synthetic)} of the clients is synthetic.")
    return lines


def cost(results: Results) -> str:
    utility, baseline = results.utility, results.baseline
    listed = [*(each.defenses for each in results.clients), *(row.defenses for row in results.attacks)]
    defenses = ", ".join(dict.fromkeys(name for own in listed for name in own))
    if utility.value is None:
        known = f"Defenses: {defenses}" if defenses else "No defense is known to have run"
        return f"{known}. Accuracy was not measured."
    if utility.value == 0 and not (baseline and baseline.value):
        return "The model has learnt nothing yet, so this run says what leaks and not what a defense costs."
    metric = _UTILITY_NAMES.get(utility.metric or "", utility.metric)
    reached = f"The model reached an {metric} of {utility.value:.1f} on held-out text"
    if not defenses:
        return f"No defense ran. {reached}."
    if not baseline or baseline.value is None:
        return (
            f"{reached} under {defenses}. What that cost was not measured: `baseline: true` also trains"
            " without them."
        )
    lost = baseline.value - utility.value
    return (
        f"{reached} under {defenses}, and {baseline.value:.1f} without:"
        f" {'a cost' if lost >= 0 else 'a gain'} of {abs(lost):.1f} points, from one run of each."
    )


def attack_summaries(rows: Sequence[Row]) -> list[AttackSummary]:
    by_attack = defaultdict(list)
    for row in rows:
        by_attack[row.id].append(row)
    summaries = []
    for name, own in by_attack.items():
        controls = [row.control for row in own if row.control]
        outcomes = {
            "found a leak in": sum(bool(row.leak) for row in own),
            "found none in": sum(row.scored and not row.leak for row in own),
            "was not scored in": sum(row.status == "ok" and not row.scored and not row.leak for row in own),
            "did not apply to": sum(row.status == "not_applicable" for row in own),
            "crashed on": sum(row.status == "failed" for row in own),
        }
        undefended = f"found a leak in {sum(bool(each.leak) for each in controls)} of {len(controls)}"
        untried = "not tried" if any(row.defenses for row in own) else "no defense ran"
        summaries.append(
            AttackSummary(
                name=name + " (tampered model)" * any(row.tampered for row in own),
                outcome=", ".join(
                    f"{what} {count} of {len(own)}" for what, count in outcomes.items() if count
                ),
                control=undefended if controls else untried,
                works_when=own[0].works_when,
                notes=list(dict.fromkeys(note for row in own for note in (*row.notes, row.reason) if note)),
            )
        )
    return summaries
