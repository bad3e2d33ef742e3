"""The report's sentences and tables, from results.json."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fedsim.scoring.verdict import INCONCLUSIVE, LEAKS, NO_LEAK_FOUND, margin

Row = dict[str, Any]
_UTILITY_NAMES = {"f1": "entity F1", "accuracy": "accuracy"}


def number(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}"


def mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def headline(verdicts: Sequence[Row]) -> str:
    count = {
        kind: sum(each["verdict"] == kind for each in verdicts)
        for kind in (LEAKS, INCONCLUSIVE, NO_LEAK_FOUND)
    }

    def clients(kind: str) -> str:
        return f"{count[kind]} of {len(verdicts)} client{'s' * (len(verdicts) != 1)}"

    what = "private text" if any(each["leak"] == "text" for each in verdicts) else "private words"
    sentences = {
        LEAKS: f"The server can read {what} from the updates of {clients(LEAKS)}.",
        INCONCLUSIVE: f"For {clients(INCONCLUSIVE)}, the test is inconclusive and shows nothing either way.",
        NO_LEAK_FOUND: (
            f"For {clients(NO_LEAK_FOUND)}, these attacks found no leak. A stronger one still might."
        ),
    }
    return (
        " ".join(sentence for kind, sentence in sentences.items() if count[kind]) or "Nothing was attacked."
    )


def strongest(rows: Sequence[Row], client: str) -> str | None:
    """What the best text attack got from the client, in counts."""
    own = [row for row in rows if client in row["contributors"] and row["rougeL"] is not None]
    if not own:
        return None
    best = max(own, key=lambda row: margin(row, "rougeL"))
    sentence = (
        f"The strongest attack, {best['attack']}, returned {number(best['exact'])}% of the records word for"
        " word"
    )
    if best["nerr"] is not None:
        sentence += f" and {best['nerr']:.0f}% of the sensitive entities whole"
        sentence += (
            "" if best["chance"]["nerr"] is None else f", where guessing gets {best['chance']['nerr']:.0f}%"
        )
    return sentence.replace(".0%", "%") + "."


def assumptions(results: Row) -> list[str]:
    rows, config = results["attacks"], results.get("config") or {}
    lines = [
        "The server follows the protocol and keeps the updates that it is sent. It knows the model and which"
        " defenses run."
    ]
    if tampering := sorted({row["attack"] for row in rows if row["tampered"]}):
        lines.append(
            f"For {', '.join(tampering)}, the server also changed the model that it sent. That lies outside"
            " the honest-but-curious setting."
        )
    for attack, given in sorted(
        {(row["attack"], " and ".join(row["knowledge"])) for row in rows if row["knowledge"]}
    ):
        lines.append(f"{attack} was given the true {given}, which a real server would have to infer.")
    if config and "study" not in results:
        rounds = ", ".join(map(str, config["capture"]["rounds"])) or "none"
        lines.append(
            f"The clients trained {config['model']} for {config['task']} in batches of"
            f" {config['batch_size']}, with dropout {'on' if config['dropout'] else 'off'}, and sent"
            f" {config['upload']}. Rounds trained: {config['rounds']}. Rounds attacked: {rounds}."
        )
    if synthetic := {client["name"] for client in results.get("clients", []) if client["synthetic"]}:
        lines.append(f"The text of {len(synthetic)} of the clients is synthetic.")
    return lines


def cost(results: Row) -> str:
    utility, baseline = results["utility"], results.get("baseline")
    defenses = ", ".join(
        dict.fromkeys(
            name for each in (*results.get("clients", []), *results["attacks"]) for name in each["defenses"]
        )
    )
    if utility["value"] is None:
        known = f"Defenses: {defenses}" if defenses else "No defense is known to have run"
        return f"{known}. Accuracy was not measured."
    reached = (
        f"The model reached an {_UTILITY_NAMES[utility['metric']]} of {utility['value']:.1f} on held-out text"
    )
    if not defenses:
        return f"No defense ran. {reached}."
    if not baseline:
        return (
            f"{reached} under {defenses}. What that cost was not measured: `baseline: true` also trains"
            " without them."
        )
    lost = baseline["value"] - utility["value"]
    return (
        f"{reached} under {defenses}, and {baseline['value']:.1f} without:"
        f" {'a cost' if lost >= 0 else 'a gain'} of {abs(lost):.1f} points, from one run of each."
    )


def attack_summaries(rows: Sequence[Row]) -> list[Row]:
    by_attack = defaultdict(list)
    for row in rows:
        by_attack[row["id"]].append(row)
    summaries = []
    for name, own in by_attack.items():
        controls = [row["control"] for row in own if row["control"]]
        outcomes = {
            "found a leak in": sum(bool(row["leak"]) for row in own),
            "found none in": sum(row["scored"] and not row["leak"] for row in own),
            "was not scored in": sum(
                row["status"] == "ok" and not row["scored"] and not row["leak"] for row in own
            ),
            "did not apply to": sum(row["status"] == "not_applicable" for row in own),
            "crashed on": sum(row["status"] == "failed" for row in own),
        }
        undefended = f"found a leak in {sum(bool(each['leak']) for each in controls)} of {len(controls)}"
        summaries.append(
            {
                "name": name + " (tampered model)" * any(row["tampered"] for row in own),
                "outcome": ", ".join(
                    f"{what} {count} of {len(own)}" for what, count in outcomes.items() if count
                ),
                "control": (
                    undefended
                    if controls
                    else "not tried"
                    if any(row["defenses"] for row in own)
                    else "no defense ran"
                ),
                "works_when": own[0]["works_when"],
                "notes": list(
                    dict.fromkeys(note for row in own for note in (*row["notes"], row["reason"]) if note)
                ),
            }
        )
    return summaries


def by_entity_type(rows: Sequence[Row]) -> list[Row]:
    groups = defaultdict(list)
    for row in rows:
        for kind, value in row["nerr_by_type"].items():
            groups[row["id"], kind].append((value, row["chance"]["nerr_by_type"].get(kind)))
    return [
        {
            "attack": attack,
            "type": kind,
            "value": mean([each[0] for each in own]),
            "chance": mean([each[1] for each in own]),
            "updates": len(own),
        }
        for (attack, kind), own in sorted(groups.items())
    ]
