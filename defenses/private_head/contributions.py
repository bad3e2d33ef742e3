"""What an attacker who knows the method can work out for any record."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from defenses.private_head.coordinates import Coordinates
from defenses.private_head.features import Group, features_of
from defenses.private_head.model import head_of
from fedsim import AgreedModel, Batch, Model, Tensors


@functools.lru_cache(maxsize=4)
def _kept_features(plan: str, tokens: int) -> Tensors:
    """Each observer's test has the same candidates. `features_of` checks that they are."""
    return {}


class HeadContributions:
    """The `Contributions` of a batch's records."""

    def __init__(self, agreed: AgreedModel, model: Model, batch: Batch) -> None:
        kept = _kept_features(agreed.model_dump_json(), int(batch.mask.sum())) if agreed.run_id else {}
        self._features = features_of(model, replace(batch, persons=()), agreed, kept)
        self._space = Coordinates(head_of(model), self._features.whitening)

    def point(self, weights: Tensors) -> torch.Tensor:
        weight, bias = (
            weights[f"classifier.linear.{name}"].to(self._space.sizes) for name in ("weight", "bias")
        )
        return self._space.point_of(weight, bias).flatten()

    def at(self, point: torch.Tensor) -> torch.Tensor:
        rows = self._for_each_record(self._space.gradients, point)
        return rows.div_(-rows.norm(dim=1, keepdim=True).clamp_min(1))

    def losses(self, point: torch.Tensor) -> torch.Tensor:
        return self._for_each_record(self._space.losses, point)

    def _for_each_record(
        self, compute: Callable[[torch.Tensor, Group], torch.Tensor], point: torch.Tensor
    ) -> torch.Tensor:
        matrix = point.view(len(self._space.directions), -1)
        found = torch.cat([compute(matrix, group) for group in self._features.groups])
        return found[torch.tensor(self._features.order).argsort()]
