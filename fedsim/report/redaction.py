"""Results without private text. Text is copied only if named here, so a new field starts out withheld."""

import re
from typing import Any

Row = dict[str, Any]
_TOP = ("status", "versions", "private_seed_fixed", "study")
_ROW_WORDS = (
    "id",
    "attack",
    "status",
    "kind",
    "leak",
    "works_when",
    "knowledge",
    "defenses",
    "not_allowed_for",
    "weaknesses",
    "setting",
)
_ROW_TABLES = ("chance", "nerr_by_type", "control", "reach", "telltale", "bound")
# Paths, columns, patterns and label names may all say something of the data.
_CONFIG = (
    *(
        "task",
        "language",
        "split",
        "rounds",
        "evaluate_every",
        "batch_size",
        "max_length",
        "dropout",
        "upload",
    ),
    *("server", "training", "seed", "device", "runtime", "capture", "control", "baseline", "bounds", "head"),
)


def redacted(results: Row) -> Row:
    config = results.get("config") or {}
    names = _aliases(results)

    def by_client(table: Row) -> Row:
        return {names[name]: value for name, value in table.items()}

    def utility(own: Row) -> Row:
        return {
            **own,
            "history": [{**each, "clients": by_client(each["clients"])} for each in own.get("history", [])],
        }

    def row(own: Row) -> Row:
        contributors = [names[name] for name in own["contributors"]]
        return {
            **_numbers(own),
            **{key: own[key] for key in (*_ROW_WORDS, *_ROW_TABLES) if key in own},
            "client": "+".join(contributors),
            "contributors": contributors,
            "options": _numbers(own["options"]),
            **{key: [] for key in ("notes", "texts", "records")},
            "reason": None,
        }

    def plugins(entries: list[Row]) -> list[Row]:
        return [{"name": entry["name"].rpartition(":")[2], **_numbers(entry)} for entry in entries]

    kept: Row = {key: results[key] for key in _TOP if key in results}
    if "study" in kept:
        table, sums = (
            kept["study"]["table"],
            {own["client"]: row(own)["client"] for own in results["attacks"]},
        )
        cells = [
            [
                sums.get(cell, "") if heading == "client" else cell
                for heading, cell in zip(table["headings"], line, strict=True)
            ]
            for line in table["rows"]
        ]
        plots = (
            []
            if any(names[name] != name for name in names) and "client" in table["headings"]
            else kept["study"]["plots"]
        )
        kept["study"] = {
            **kept["study"],
            "table": {**table, "rows": cells},
            "plots": plots,
            "definition": None,
            "command": None,
            "figures": None,
        }
    shown = {key: config[key] for key in _CONFIG if key in config}
    if shown:
        model = "a local model" if config["model"].startswith("/") else config["model"]
        shown |= {
            "model": model,
            "defenses": plugins(config["defenses"]),
            "attacks": plugins(config["attacks"]),
        }
    return {
        **kept,
        "redacted": True,
        "error": None,
        "warnings": (
            [f"{len(results['warnings'])} warnings were withheld, since they may quote the data."]
            if results.get("warnings")
            else []
        ),
        "config": shown,
        "utility": utility(results["utility"]),
        **({"baseline": utility(results["baseline"])} if results.get("baseline") else {}),
        "clients": [{**client, "name": names[client["name"]]} for client in results.get("clients", [])],
        "rounds": [{**entry, "replies": by_client(entry["replies"])} for entry in results.get("rounds", [])],
        "verdicts": [{**each, "client": names[each["client"]]} for each in results["verdicts"]],
        "attacks": list(map(row, results["attacks"])),
        "controls": list(map(row, results["controls"])),
    }


def _numbers(fields: Row) -> Row:
    return {key: value for key, value in fields.items() if isinstance(value, int | float | None)}


def _aliases(results: Row) -> dict[str, str]:
    """A client that `partition` made is named after a value in the data, such as a doctor or a ward."""
    listed = [client["name"] for client in results.get("clients", [])]
    names = dict.fromkeys([*listed, *(name for row in results["attacks"] for name in row["contributors"])])
    chosen = (results.get("config") or {}).get("clients", {})
    return {
        name: name if name in chosen or re.fullmatch(r"node-\d+", name) else f"client {place}"
        for place, name in enumerate(names, 1)
    }
