"""Deep Leakage from Gradients (Zhu et al., 2019), with Adam as in LAMP's code."""

from attacks._engine.matching import GradientMatching
from attacks._engine.metrics import Squared


class Dlg(GradientMatching):
    """Matches the gradient by squared L2 distance, from one random start."""

    def metric(self) -> Squared:
        return Squared()
