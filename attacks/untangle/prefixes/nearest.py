"""Where no activation lies quite in its span: each record goes on with the word that comes nearest."""

from collections.abc import Sequence

import torch
from scipy.optimize import linear_sum_assignment

from attacks.untangle.certify import Recovered, uncertified
from attacks.untangle.prefixes.decoder import Decoder, Prefix
from attacks.untangle.prefixes.words import Words
from attacks.untangle.spans import Span
from fedsim import AttackContext

# So many words go through all layers for each prefix. The first layer chooses them.
_FINALISTS = 16
# In standard deviations of a word among random ones: a record goes on from the first, and a new one branches
# off from the second.
_GOES_ON, _BRANCHES = 1.5, 3.0
# What a word's evidence counts for when a second record takes it at the same position.
_SHARED = 0.7
# So many random records show how near each word usually lies.
_DRAWS = 5
_TINY = 1e-7


class Closeness:
    """How much nearer the spans a word lies after a prefix than it does in random records."""

    def __init__(
        self, decoder: Decoder, spans: Sequence[Span], words: Words, tokens: torch.Tensor, longest: int
    ) -> None:
        self.decoder, self.tokens, self._spans = decoder, tokens, spans
        draws = [decoder.in_random_records(tokens) for _ in range(_DRAWS)]
        levels = torch.stack([self._levels(each) for each in draws])
        self._usual = levels.median(0).values
        self._spread = (levels - self._usual).abs().mean((0, 2))[:, None].clamp_min(_TINY) * 1.4
        self._placed = torch.zeros(len(tokens), longest, device=tokens.device)
        if decoder.has_positions:
            placed = words.distances(range(longest), tokens).clamp_min(_TINY).log()
            placed -= placed.median(0).values
            placed -= placed.median(1, keepdim=True).values
            self._placed = -placed / (1.4826 * placed.abs().median(0).values).clamp_min(_TINY)

    def _levels(self, activations: Sequence[torch.Tensor]) -> torch.Tensor:
        layers = zip(self._spans, activations, strict=False)
        return torch.stack([span.distance(span.units(each)) for span, each in layers]).clamp_min(_TINY).log()

    def after(self, prefix: Prefix) -> torch.Tensor:
        """One score a word."""
        placed, first = self._placed[:, len(prefix.tokens)], next(self.decoder.following(prefix, self.tokens))
        usual, levels = self._usual, self._levels([first])
        if not prefix.tokens:
            # A first token has no context, and its activations are unlike all others.
            levels = levels[0] - levels.median()
            return _together(-levels / (1.4826 * levels.abs().median()).clamp_min(_TINY), placed)
        rough = _together(((usual[:1] - levels) / self._spread[:1])[0], placed)
        best = rough.topk(min(_FINALISTS, len(rough))).indices
        levels = self._levels(list(self.decoder.following(prefix, self.tokens[best])))
        fine = _together(((usual[:, best] - levels) / self._spread).mean(0), placed[best])
        return torch.zeros_like(rough).index_put_((best,), fine)


def _together(in_context: torch.Tensor, placed: torch.Tensor) -> torch.Tensor:
    return (in_context + placed) / 2**0.5 if placed.any() else in_context


def grow_nearest(closeness: Closeness, records: int, longest: int, context: AttackContext) -> list[Recovered]:
    """Confidence is the share of a record's tokens that stand out clearly."""
    growing, ended = [(Prefix(), 0)], []
    for position in range(longest):
        if not growing or context.out_of_time():
            break
        scores = torch.stack([closeness.after(prefix) for prefix, _ in growing]).cpu()
        chosen = _chosen(scores, records - len(ended))
        going_on = {row for row, _ in chosen}
        ended += [each for row, each in enumerate(growing) if row not in going_on and position]
        growing = [
            (
                closeness.decoder.extended(growing[row][0], int(closeness.tokens[column])),
                growing[row][1] + int(scores[row, column] > _BRANCHES),
            )
            for row, column in chosen
        ]
        context.progress(position + 1, longest)
    found = [(prefix.tokens, clear) for prefix, clear in (*ended, *growing) if prefix.tokens]
    return [
        uncertified(list(tokens), clear / len(tokens))
        for tokens, clear in sorted(found, key=lambda each: -each[1])
    ]


def _chosen(scores: torch.Tensor, room: int) -> list[tuple[int, int]]:
    """Pairs of a prefix and a word. Each prefix gets one or ends, and clear words that are left branch off."""
    count = scores.shape[1]
    options = torch.cat([scores, _SHARED * scores, scores.new_full((len(scores), len(scores)), _GOES_ON)], 1)
    rows, columns = linear_sum_assignment(options.numpy(), maximize=True)
    chosen = [
        (int(row), int(column) % count)
        for row, column in zip(rows, columns, strict=True)
        if column < 2 * count
    ]
    best, owners = scores.max(0)
    best[[column for _, column in chosen]] = 0
    left = [int(column) for column in best.argsort(descending=True) if best[column] > _BRANCHES]
    return chosen + [(int(owners[column]), column) for column in left[: max(0, room - len(scores))]]
