"""Whether a model has learnt anything."""

from dataclasses import dataclass

from scipy.stats import binom

from fedsim.store.results import Results, Utility

_SPLITS = ("dev", "test")
_LUCK = 0.05


@dataclass(frozen=True)
class Baseline:
    """What needs no private data: one answer for every record, or the model as it is before training."""

    untrained: Utility

    def level(self, utility: Utility, split: str = "test") -> float:
        levels = (getattr(each, split, None) or 0.0 for each in (utility.trivial, self.untrained))
        return max(levels, key=utility.merit)

    def is_beaten_by(self, results: Results) -> bool:
        """On each split, and with more right answers over both than luck explains."""
        utility = results.utility
        sizes = {
            split: sum((client.records or {}).get(split, 0) for client in results.clients)
            for split in _SPLITS
            if getattr(utility, split) is not None
        }
        if not sizes or not utility.trivial:
            return False
        if any(
            utility.merit(getattr(utility, split)) <= utility.merit(self.level(utility, split))
            for split in sizes
        ):
            return False
        if utility.is_perplexity:
            # No model guesses its way to a lower one.
            return True
        # An F1 is taken as a share of the records, which understates the evidence.
        right = sum(getattr(utility, split) / 100 * size for split, size in sizes.items())
        by_luck = sum(
            (getattr(utility.chance, split) if utility.chance else self.level(utility, split)) / 100 * size
            for split, size in sizes.items()
        )
        records = sum(sizes.values())
        return bool(binom.sf(round(right) - 1, records, by_luck / records) <= _LUCK)
