"""The base class of attacks that tell which of some records were trained on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar, Literal

from fedsim.attack.base import Attack
from fedsim.attack.observation import Observation
from fedsim.data.source import DataSource


class MembershipAttack(Attack):
    """Scores `observation.candidates`, higher for a record that was trained on."""

    file_options: ClassVar[tuple[str, ...]] = ("candidates", "reference")

    # Data files. Without `candidates`, true and unused records are drawn from truth/, shuffled and unmarked.
    candidates: str | DataSource | None = None
    reference: str | DataSource | None = None
    # `needed` passes over a client whose updates are undefended and within the other attacks' reach.
    when: Literal["always", "needed"] = "always"

    def group(self, observations: Sequence[Observation]) -> list[list[Observation]]:
        """A client's rounds, in their order. They share their candidates."""
        by_client = defaultdict(list)
        for observation in observations:
            by_client[observation.client].append(observation)
        return list(by_client.values())

    def pools_rounds(self) -> bool:
        """Whether a round's scores hold earlier rounds' evidence too, as those of `reconstruct_many` do."""
        return type(self).reconstruct_many is not Attack.reconstruct_many
