"""--fail-above: a run as a gate in CI."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fedsim.base import terminal
from fedsim.base.errors import GateTripped, InputError, suggest
from fedsim.store.results import INCONCLUSIVE, NO_LEAK_FOUND, Results
from fedsim.store.rows import MEMBERSHIP_METRICS, Kind, Row

# The scores of which more is worse, and the kinds of attack that give them.
_GIVEN_BY: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys(("rouge1", "rouge2", "rougeL", "best_rougeL", "exact"), ("text",)),
    **dict.fromkeys(("nerr", "nerr_numeric", "nerr_character", "nerr_anywhere"), ("text",)),
    **dict.fromkeys(
        ("token_recovery", "token_precision", "token_recovery_sensitive", "token_recovery_other"),
        ("text", "tokens"),
    ),
    **dict.fromkeys(MEMBERSHIP_METRICS, ("membership",)),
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
            if metric not in _GIVEN_BY:
                raise InputError(f"--fail-above cannot gate on '{metric}'. {suggest(metric, _GIVEN_BY)}")
            try:
                limits[metric] = float(value)
            except ValueError:
                limits[metric] = math.nan
            if not 0 <= limits[metric] < math.inf:
                raise InputError(
                    f"--fail-above takes a score from 0 to 100, as in nerr=5, but got '{assignment}'."
                )
            if metric in MEMBERSHIP_METRICS and limits[metric] > 1:
                raise InputError(
                    f"{metric} runs from 0 to 1, as in auc=0.6, but --fail-above got '{assignment}'."
                )
        if over_chance and not limits:
            raise InputError("--over-chance needs --fail-above.")
        return cls(limits, over_chance)

    def apply(self, results: Results) -> None:
        if not self.limits:
            return
        rows = results.attacks
        faults = [fault for metric in self.limits for fault in self._excesses(metric, rows)]
        # A client that leaks has a verdict, but a stronger attack might still raise its score past the limit.
        could_rise = not faults and any(self._could_rise(metric, rows) for metric in self.limits)
        for each in results.verdicts:
            if each.verdict == INCONCLUSIVE or (could_rise and each.doubts):
                faults.append(f"The result for {each.client} is inconclusive: {each.doubts[0]}")
        if faults:
            raise GateTripped("\n".join(["The run does not pass --fail-above.", *faults]))
        for metric in self.limits:
            for each in results.verdicts:
                own = [
                    row for row in rows if each.client in row.contributors and row.kind in _GIVEN_BY[metric]
                ]
                # Where no such attack applies, the test of membership has answered for it.
                answered = each.verdict == NO_LEAK_FOUND and not own
                if not answered and all(self._value(row, metric) is None for row in own):
                    what = f"{metric} or its chance level" if self.over_chance else metric
                    raise InputError(
                        f"{what} is undefined on the captured batches of {each.client}."
                        " Gate on another score."
                    )
        terminal.say("The run passes --fail-above.")

    def _could_rise(self, metric: str, rows: Sequence[Row]) -> bool:
        """No attack finds more tokens than a certified token set holds."""
        captures = {(row.client, row.round) for row in rows}
        whole = {(row.client, row.round) for row in rows if row.kind == "tokens" and any(row.certified or ())}
        highest = 1 if metric in MEMBERSHIP_METRICS else 100
        return self.limits[metric] < highest and ("tokens" not in _GIVEN_BY[metric] or whole != captures)

    def _value(self, row: Row, metric: str) -> float | None:
        value, chance = row.score(metric), row.chance_of(metric) if self.over_chance else 0
        return None if value is None or chance is None else value - chance

    def _excesses(self, metric: str, rows: Sequence[Row]) -> Iterator[str]:
        digits = 2 if metric in MEMBERSHIP_METRICS else 1
        for row in rows:
            if (value := self._value(row, metric)) is not None and value > self.limits[metric]:
                yield (
                    f"{row.id} on {row.client}, round {row.round}: {metric} is {value:.{digits}f}"
                    f"{' over chance' * self.over_chance}, above {self.limits[metric]:g}."
                )
