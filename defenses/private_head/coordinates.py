"""The coordinates in which gradients are clipped and noised."""

import torch
import torch.nn.functional as F

from defenses.private_head.features import Group, Whitening
from defenses.private_head.model import Head
from defenses.private_head.tags import OUTSIDE

# The norms to which a person's gradient is clipped.
_CLIP_FOR_TOKENS, _CLIP_FOR_TEXTS = 0.3, 0.2
# Sizes beside 1 for a row's own features: of those 1 and 2 tokens away, and of the bias's constant.
_NEIGHBOURS, _BIAS = (1.0, 0.6, 0.3), 0.25
# The size of the one direction that tells B from I in all types, beside 1 for each type's own.
_POSITION = 0.5


class Coordinates:
    """A point has a row for each direction of the logits. Its columns are the whitened features of the
    window, and then the bias.
    """

    def __init__(self, head: Head, whitening: Whitening) -> None:
        self.head, self.whitening = head, whitening
        self.clip = _CLIP_FOR_TOKENS if head.per_token else _CLIP_FOR_TEXTS
        sizes = head.linear.weight.new_tensor([*(_NEIGHBOURS[abs(each)] for each in head.offsets), _BIAS])
        self.sizes = sizes / sizes.norm()
        self.directions = _directions(head).to(sizes)

    def whitened(self, point: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A point as a weight and a bias on whitened rows, for each direction."""
        blocks = point[:, :-1].unflatten(1, (len(self.head.offsets), -1)) * self.sizes[:-1, None]
        return blocks, point[:, -1] * self.sizes[-1]

    def as_tensors(self, point: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A point as a change of the head's weight and bias."""
        blocks, bias = self.whitened(point)
        blocks = blocks @ self.whitening.matrix.T
        bias = bias - (blocks @ self.whitening.mean).sum(1)
        return self.directions.T @ blocks.flatten(1), bias @ self.directions

    def point_of(self, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        """The inverse of `as_tensors`."""
        inverse = torch.linalg.pinv(self.directions.T)
        blocks = (inverse @ weight).unflatten(1, (len(self.head.offsets), -1))
        bias = inverse @ bias + (blocks @ self.whitening.mean).sum(1)
        blocks = blocks @ torch.linalg.inv(self.whitening.matrix.T) / self.sizes[:-1, None]
        return torch.cat([blocks.flatten(1), bias[:, None] / self.sizes[-1]], 1)

    def logits(self, point: torch.Tensor, group: Group) -> torch.Tensor:
        """The window is applied by shifting the outputs, which are far fewer than the features."""
        blocks, bias = self.whitened(point)
        parts = (group.rows @ blocks.flatten(0, 1).T).unflatten(2, blocks.shape[:2]).unbind(3)
        outputs = [part.roll(-offset, 1) for part, offset in zip(parts, self.head.offsets, strict=True)]
        return (torch.stack(outputs).sum(0) + bias) @ self.directions

    def losses(self, point: torch.Tensor, group: Group) -> torch.Tensor:
        """One for each person."""
        logits = self.logits(point, group)
        if self.head.multilabel:
            losses = F.binary_cross_entropy_with_logits(logits, group.targets.float(), reduction="none").sum(
                2
            )
        else:
            losses = F.cross_entropy(logits.mT, group.targets, reduction="none")
        return (losses * group.weights).sum(1)

    def gradients(self, point: torch.Tensor, group: Group) -> torch.Tensor:
        """A row for each person: the gradient of their loss, over the clipping norm."""
        logits, weights = self.logits(point, group), group.weights[..., None]
        if self.head.multilabel:
            errors = logits.sigmoid() - group.targets
        else:
            errors = logits.softmax(-1) - F.one_hot(group.targets, logits.shape[-1])
        # Padding follows other people's lengths, so not even an overflow there may count.
        errors = (errors @ self.directions.T * (weights / self.clip)).where(weights > 0, 0)
        shifted = torch.stack([errors.roll(offset, 1) for offset in self.head.offsets], -1) * self.sizes[:-1]
        of_blocks = (shifted.flatten(2).mT @ group.rows).view(len(errors), len(point), -1)
        return torch.cat([of_blocks, errors.sum(1)[..., None] * self.sizes[-1]], 2).flatten(1)


def _directions(head: Head) -> torch.Tensor:
    """The ways in which the logits may move. A type's B and I share one, and learn from the same words."""
    if not head.per_token:
        return torch.eye(len(head.labels))
    types = [tag if tag == OUTSIDE else tag[2:] + "-" for tag in head.labels]
    shared = [[float(each == kind) for each in types] for kind in dict.fromkeys(types)]
    return torch.tensor(
        [*shared, [{"B": _POSITION, "I": -_POSITION}.get(tag[0], 0.0) for tag in head.labels]]
    )
