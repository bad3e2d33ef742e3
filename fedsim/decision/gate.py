"""--fail-on-leak and --fail-above: a run as a gate in CI."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fedsim.base.errors import GateTripped, InputError, suggest
from fedsim.store.attack_result import OBSERVERS, SERVER, AttackResult, known_to
from fedsim.store.evidence import MEMBERSHIP_METRICS, Kind
from fedsim.store.results import INCONCLUSIVE, LEAKS, PASSING, Results, Verdict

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
    limits: dict[str, float] = field(default_factory=dict)
    over_chance: bool = False
    on_leak: bool = False
    # Whose verdict it goes by.
    observer: str = SERVER

    @classmethod
    def parse(
        cls, assignments: Sequence[str], over_chance: bool, on_leak: bool = False, observer: str = SERVER
    ) -> "Gate":
        if observer not in OBSERVERS:
            raise InputError(f"--observer cannot be '{observer}'. {suggest(observer, OBSERVERS)}")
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
        return cls(limits, over_chance, on_leak, observer)

    @property
    def flags(self) -> str:
        """Empty where there is no gate."""
        given = {"--fail-on-leak": self.on_leak, "--fail-above": self.limits}
        flags = " and ".join(flag for flag, is_given in given.items() if is_given)
        return f"{flags} with --observer {self.observer}" if flags and self.observer != SERVER else flags

    @property
    def needs(self) -> list[tuple[Kind, ...]]:
        """For each score, the kinds of attack of which one must have run."""
        return list(dict.fromkeys(_GIVEN_BY[metric] for metric in self.limits))

    def apply(self, results: Results) -> None:
        """Raises GateTripped, or InputError where the data cannot define a score."""
        if not self.flags:
            return
        rows = known_to(self.observer, results.attacks)
        faults = [fault for metric in self.limits for fault in self._excesses(metric, rows)]
        by_client = [
            (verdict, [each for each in rows if verdict.client in each.update.contributors])
            for verdict in results.verdicts
        ]
        faults += filter(None, (self._verdict_fault(*pair) for pair in by_client))
        if not results.verdicts:
            faults.append("Nothing was attacked, so there is no verdict.")
        if faults:
            raise GateTripped("\n".join([f"The run does not pass {self.flags}.", *faults]))
        for metric in self.limits:
            for verdict, client_results in by_client:
                self._require_score(
                    metric, verdict, [each for each in client_results if each.kind in _GIVEN_BY[metric]]
                )

    def _verdict_fault(self, verdict: Verdict, results: Sequence[AttackResult]) -> str | None:
        own = verdict.observers[self.observer]
        if own.verdict == INCONCLUSIVE:
            return f"The result for {verdict.client} is inconclusive: {own.doubts[0]}"
        if own.verdict != LEAKS:
            return None
        if self.on_leak:
            return f"{verdict.client} leaks. {own.reasons[0]}"
        # A score is only a floor: what leaks at all, a stronger attack may read better.
        for metric in self.limits:
            if self._highest(metric, results) > self.limits[metric]:
                fault = f"{verdict.client} leaks, so a stronger attack might take {metric} past the limit."
                return " ".join([fault, own.reasons[0], *own.doubts[:1]])
        return None

    def _highest(self, metric: str, results: Sequence[AttackResult]) -> float:
        """The most that any attack could score."""
        chances = [chance for each in results if (chance := each.chance_of(metric)) is not None]
        return (1 if metric in MEMBERSHIP_METRICS else 100) - (
            min(chances, default=0) if self.over_chance else 0
        )

    def _require_score(self, metric: str, verdict: Verdict, results: Sequence[AttackResult]) -> None:
        # Where no such attack applies, the test of membership or the guarantee has answered for it.
        if verdict.observers[self.observer].verdict in PASSING and not results:
            return
        if all(self._value(each, metric) is None for each in results):
            what = f"{metric} or its chance level" if self.over_chance else metric
            raise InputError(
                f"{what} is undefined on the captured batches of {verdict.client}. Gate on another score."
            )

    def _value(self, result: AttackResult, metric: str) -> float | None:
        value, chance = result.score(metric), result.chance_of(metric) if self.over_chance else 0
        return None if value is None or chance is None else value - chance

    def _excesses(self, metric: str, results: Sequence[AttackResult]) -> Iterator[str]:
        digits, over = 2 if metric in MEMBERSHIP_METRICS else 1, " over chance" if self.over_chance else ""
        for result in results:
            if (value := self._value(result, metric)) is not None and value > self.limits[metric]:
                when = "all rounds" if result.update.summed else f"round {result.round}"
                yield (
                    f"{result.id} on {result.client}, {when}: {metric} is"
                    f" {value:.{digits}f}{over}, above {self.limits[metric]:g}."
                )
