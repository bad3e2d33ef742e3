"""From vectors back to tokens."""

from collections.abc import Collection

import torch
import torch.nn.functional as F

from attacks._engine.guess import Frame
from attacks._engine.tokens import Rows

# Where the leaked set may have gaps, its tokens get this head start in cosine, and the rest stay possible.
_HEAD_START = 0.15


class Decoder:
    """Each vector becomes its cosine-nearest token. Special tokens are never among them."""

    def __init__(self, table: torch.Tensor, special: Collection[int], leaked: Rows | None) -> None:
        self.table = table.detach()
        ordinary = torch.ones(len(table), dtype=torch.bool, device=table.device)
        ordinary[list(special)] = False
        seen = torch.zeros_like(ordinary)
        if leaked:
            seen[leaked.indices] = True
        limited = leaked is not None and leaked.complete and bool((seen & ordinary).any())
        self.tokens = (ordinary & seen if limited else ordinary).nonzero()[:, 0]
        self._inverse_norms = 1 / self.table.norm(dim=1).clamp_min(1e-12)[self.tokens]
        self._bonus = _HEAD_START * seen[self.tokens]
        self._candidates = self.table[self.tokens] if limited else None

    def nearest(self, embeddings: torch.Tensor) -> torch.Tensor:
        directions = F.normalize(embeddings, dim=-1)
        if self._candidates is None:
            products = (directions @ self.table.T)[..., self.tokens]
        else:
            products = directions @ self._candidates.T
        return self.tokens[(products * self._inverse_norms + self._bonus).argmax(-1)]

    def records(self, embeddings: torch.Tensor, frame: Frame) -> list[list[int]]:
        """The text of one guess, whose axes are (record, position, width)."""
        return [
            self.nearest(row[1 : length - 1]).tolist()
            for row, length in zip(embeddings, frame.lengths, strict=True)
        ]
