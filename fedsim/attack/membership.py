"""The base class of attacks that tell which of some records were trained on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import ClassVar

from fedsim.attack.base import Attack
from fedsim.attack.observation import Observation
from fedsim.data.source import DataSource


class MembershipAttack(Attack):
    """An `Attack` that scores `observation.candidates`.

    Args:
        candidates, reference: Data files. By default, true and unused records are drawn, shuffled and
            unmarked.

    Attributes:
        file_options: As for a `Defense`.
    """

    file_options: ClassVar[tuple[str, ...]] = ("candidates", "reference")

    candidates: str | DataSource | None = None
    reference: str | DataSource | None = None

    def group(self, observations: Sequence[Observation]) -> list[list[Observation]]:
        # A client's rounds share their candidates.
        by_client = defaultdict(list)
        for observation in observations:
            by_client[observation.client].append(observation)
        return list(by_client.values())

    def pools_rounds(self) -> bool:
        # The scores of `reconstruct_many` hold the evidence of earlier rounds too.
        return type(self).reconstruct_many is not Attack.reconstruct_many
