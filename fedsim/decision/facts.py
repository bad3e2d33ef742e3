"""What a verdict needs to know of a client besides the attacks on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fedsim.config.schema import DEFAULT_RISK_LIMIT
from fedsim.store.attack_result import AttackResult
from fedsim.store.results import Guarantee
from fedsim.store.truth import Identifier


@dataclass(frozen=True)
class ClientFacts:
    """None stands for unknown, which never helps a client."""

    # Those in which it sent an update.
    rounds: Sequence[int] | None = None
    # Of its training split.
    people: int | None = None
    records: int | None = None
    # `record` where its people are only records and their copies.
    unit: str | None = None
    # Whether the training ran all its rounds.
    is_finished: bool = True
    guarantees: Mapping[str, Guarantee] = field(default_factory=dict)
    # Its own account, even where that is taken as no guarantee.
    claim: Guarantee | None = None
    # How its canaries refute its account.
    refutation: str | None = None
    risk_limit: float = DEFAULT_RISK_LIMIT
    # Where a defense rewrites its records: the marked values of all that it trained on.
    identifiers: Sequence[Identifier] | None = None

    def ceiling(self, observer: str) -> float | None:
        return self._for_a_person(self.guarantees.get(observer))

    def claimed_ceiling(self, observer: str) -> float | None:
        """What a floor can refute."""
        return self._for_a_person(self.guarantees.get(observer, self.claim))

    def _for_a_person(self, guarantee: Guarantee | None) -> float | None:
        """A guarantee for one record proves nothing of someone who has several."""
        has_one_each = self.unit == "record" or (self.people is not None and self.people == self.records)
        return guarantee.ceiling if guarantee and (guarantee.unit == "person" or has_one_each) else None

    def is_covered_by(self, result: AttackResult) -> bool:
        """Whether it saw all rounds at once. Noise averages out in their sum, and not in pooled scores."""
        return self.rounds is not None and set(self.rounds) <= set(result.rounds_seen)
