"""--fail-above: a run as a gate in CI."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fedsim.base import terminal
from fedsim.base.errors import GateTripped, InputError, suggest
from fedsim.scoring.verdict import INCONCLUSIVE

# The scores of which more is worse, and whether they need text to come back in order.
_NEEDS_TEXT = {
    **dict.fromkeys(("rouge1", "rouge2", "rougeL", "best_rougeL", "exact"), True),
    **dict.fromkeys(("nerr", "nerr_numeric", "nerr_character", "nerr_anywhere"), True),
    **dict.fromkeys(
        ("token_recovery", "token_precision", "token_recovery_sensitive", "token_recovery_other"), False
    ),
}


@dataclass(frozen=True)
class Gate:
    limits: dict[str, float]
    over_chance: bool = False

    @classmethod
    def parse(cls, assignments: Sequence[str], over_chance: bool) -> "Gate":
        limits = {}
        for assignment in assignments:
            metric, _, value = assignment.partition("=")
            if metric not in _NEEDS_TEXT:
                raise InputError(f"--fail-above cannot gate on '{metric}'. {suggest(metric, _NEEDS_TEXT)}")
            try:
                limits[metric] = float(value)
            except ValueError:
                limits[metric] = math.nan
            if not 0 <= limits[metric] < math.inf:
                raise InputError(
                    f"--fail-above takes a score from 0 to 100, as in nerr=5, but got '{assignment}'."
                )
        if over_chance and not limits:
            raise InputError("--over-chance needs --fail-above.")
        return cls(limits, over_chance)

    def apply(self, results: dict[str, Any]) -> None:
        if not self.limits:
            return
        faults = [fault for metric in self.limits for fault in self._excesses(metric, results["attacks"])]
        # A client that leaks has a verdict, but a stronger attack might still raise its score past the limit.
        could_rise = not faults and any(
            self._could_rise(metric, results["attacks"]) for metric in self.limits
        )
        for each in results["verdicts"]:
            if each["verdict"] == INCONCLUSIVE or (could_rise and each["doubts"]):
                faults.append(f"The result for {each['client']} is inconclusive: {each['doubts'][0]}")
        if faults:
            raise GateTripped("\n".join(["The run does not pass --fail-above.", *faults]))
        for metric in self.limits:
            scored = {
                name
                for row in results["attacks"]
                if self._value(row, metric) is not None
                for name in row["contributors"]
            }
            if lacking := [each["client"] for each in results["verdicts"] if each["client"] not in scored]:
                what = f"{metric} or its chance level" if self.over_chance else metric
                raise InputError(
                    f"{what} is undefined on the captured batches of {lacking[0]}. Gate on another score."
                )
        terminal.say("The run passes --fail-above.")

    def _could_rise(self, metric: str, rows: Sequence[dict[str, Any]]) -> bool:
        """No attack finds more tokens than a certified token set holds."""
        captures = {(row["client"], row["round"]) for row in rows}
        whole = {
            (row["client"], row["round"])
            for row in rows
            if row["kind"] == "tokens" and any(row["certified"] or ())
        }
        return self.limits[metric] < 100 and (_NEEDS_TEXT[metric] or whole != captures)

    def _value(self, row: dict[str, Any], metric: str) -> float | None:
        value, chance = row[metric], row["chance"][metric] if self.over_chance else 0
        return None if value is None or chance is None else value - chance

    def _excesses(self, metric: str, rows: Sequence[dict[str, Any]]) -> Iterator[str]:
        for row in rows:
            if (value := self._value(row, metric)) is not None and value > self.limits[metric]:
                yield (
                    f"{row['id']} on {row['client']}, round {row['round']}: {metric} is {value:.1f}"
                    f"{' over chance' * self.over_chance}, above {self.limits[metric]:g}."
                )
