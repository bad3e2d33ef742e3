"""TAG (Deng et al., 2021)."""

from pydantic import Field

from attacks._engine.matching import GradientMatching
from attacks._engine.metrics import Squared


class Tag(GradientMatching):
    """Matches the gradient by squared L2 plus L1 distance, from one random start."""

    l1_weight: float = Field(0.01, ge=0)
    l1_by_layer: bool = False

    def metric(self) -> Squared:
        return Squared(self.l1_weight, self.l1_by_layer)
