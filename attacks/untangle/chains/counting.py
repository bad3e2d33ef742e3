"""How often each token occurs.

A further occurrence adds a direction to the first layer's span. That direction is one in which the token's
activations vary from context to context.
"""

import torch

from attacks._engine.spectra import gram_eigh
from attacks.untangle.draft import SpecialTokens
from attacks.untangle.encoder import Encoder
from attacks.untangle.spans import Span

_CONTEXTS, _LENGTH = 24, 48
# Most tokens occur once, and their leverage is the floor.
_SINGLETON_QUANTILE = 0.65
_TINY = 1e-12


def shuffled_activations(encoder: Encoder, words: torch.Tensor, special: SpecialTokens) -> list[torch.Tensor]:
    """Each layer's activations for `words`, shuffled into records."""
    order, records = torch.randperm(len(words), device=words.device), -(-len(words) // _LENGTH)
    tokens = torch.cat([words.new_tensor(special).repeat_interleave(records), words[order]])
    slots = torch.arange(len(tokens), device=words.device)
    owners, positions = slots % records, slots // records
    # The ends go from second place to last.
    positions = torch.where(positions == 1, positions.max(), positions - (positions > 1).long())
    found = encoder.run(tokens, positions, owners).activations
    return [activations[2 * records :][order.argsort()] for activations in found]


class Counts:
    def __init__(self, encoder: Encoder, span: Span, words: torch.Tensor, special: SpecialTokens) -> None:
        self.span, self.words, first = span, words, encoder.first_layers(1)
        units = torch.stack(
            [span.units(shuffled_activations(first, words, special)[0]) for _ in range(_CONTEXTS)], 1
        )
        self._means = units.mean(1)
        varied = units - self._means[:, None]
        # Of a token's unit vector across contexts.
        self.variance = float(varied.square().sum(2).mean())
        inside = varied @ span.basis.T
        outside = varied.square().sum((1, 2)) - inside.square().sum((1, 2))
        self._varied = inside / outside.clamp_min(_TINY).sqrt()[:, None, None]

    def repeats(self, count: int) -> torch.Tensor:
        """The tokens of `count` occurrences beyond each one's first."""
        leverage = self.leverage(self._means, len(self.span.basis) - len(self.words))
        shares = (leverage - leverage.quantile(_SINGLETON_QUANTILE)).clamp_min(_TINY)
        # Sainte-Laguë's divisors share them out in proportion.
        claims = shares[:, None] / (torch.arange(max(1, count), device=shares.device) + 0.5)
        return self.words[claims.flatten().topk(max(0, count)).indices // claims.shape[1]]

    def leverage(self, units: torch.Tensor, directions: int) -> torch.Tensor:
        """Each token's share of the directions of the span that `units` explain least."""
        explained = torch.linalg.qr(units.T).Q.T @ self.span.basis.T
        left = self._varied @ gram_eigh(explained).vectors[:, : max(1, directions)]
        whitened = torch.linalg.qr(left.flatten(0, 1)).Q
        return whitened.square().sum(1).view(len(self.words), -1).sum(1)
