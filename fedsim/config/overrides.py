"""Settings given on the command line: `--set` and Flower's `--run-config`."""

import re
from collections.abc import Iterable
from typing import Any

from fedsim.base.errors import InputError
from fedsim.config.yaml_text import parse_yaml

_RUN_CONFIG_PAIR = re.compile(r"""\s*([^\s=]+)\s*=\s*("(?:[^"\\]|\\.)*"|'[^']*'|[^\s"']+)(?:\s+|$)""")


def parse_assignments(assignments: Iterable[str]) -> list[tuple[str, object]]:
    """Split each `dotted.key=YAML value`."""
    pairs = []
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals or not all(key.strip().split(".")):
            raise InputError(f"--set takes KEY=VALUE, such as batch_size=8, but got '{assignment}'.")
        pairs.append((key.strip(), parse_yaml(value, f"--set {key}")))
    return pairs


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in parse_assignments(assignments):
        assign(settings, key, value)
    return settings


def parse_run_config(text: str) -> list[tuple[str, object]]:
    """Split `k=v k="v"`. Flower's syntax has no lists or mappings, so these come as quoted YAML."""
    pairs, position, text = [], 0, text.strip()
    while position < len(text):
        match = _RUN_CONFIG_PAIR.match(text, position)
        if not match:
            raise InputError(
                f"--run-config cannot be read from '{text[position:]}' on. "
                """Write pairs such as: rounds=3 model="name" attacks="[{name: dlg}]"."""
            )
        key, position = match[1], match.end()
        value = parse_yaml(match[2], f"--run-config {key}")
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = parse_yaml(value, f"--run-config {key}")
        # Flower apps spell their keys with hyphens, but a client's name is the user's own.
        pairs.append((key if key.startswith("clients.") else key.replace("-", "_"), value))
    return pairs


def assign(settings: dict[str, Any], dotted_key: str, value: object) -> None:
    """Set a nested value. A part of the key that is a number indexes a list."""
    *parents, last = dotted_key.split(".")
    node: Any = settings
    for part in parents:
        slot = _slot(node, part, dotted_key)
        child = node.get(slot) if isinstance(node, dict) else node[slot]
        if child is None:
            child = {}
        elif isinstance(child, str) and len(parents) > 1:
            # `legal: cases.jsonl` and `- prune` are short for mappings.
            child = {"name" if isinstance(node, list) else "path": child}
        node[slot] = child
        node = child
    node[_slot(node, last, dotted_key)] = value


def _slot(node: Any, part: str, dotted_key: str) -> Any:
    if isinstance(node, dict):
        return part
    if not isinstance(node, list):
        raise InputError(f"Cannot set {dotted_key}: '{part}' would lie inside the plain value {node!r}.")
    if not part.isdecimal() or int(part) >= len(node):
        raise InputError(
            f"Cannot set {dotted_key}: '{part}' is no position in a list of {len(node)}. "
            "Count from 0, or set the whole list."
        )
    return int(part)
