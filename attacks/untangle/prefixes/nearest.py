"""Where no activation lies quite in its span: each record goes on with the word that comes nearest."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment

from attacks.untangle.certify import Recovered, uncertified
from attacks.untangle.prefixes.decoder import Decoder, Prefix
from attacks.untangle.spans import Span
from fedsim import AttackContext

# So many random records show how near each word usually lies.
_DRAWS = 5
# The first layers choose the words that go through all of them.
_FIRST_LAYERS, _FINALISTS = 2, 24
# A first token has no context to tell it by, so this many are tried for each record. The second decides.
_OPENINGS = 3
# As shares of a typical chosen word's score: a record goes on from the first, and another branches off from
# the second.
_GOES_ON, _BRANCHES = 0.2, 0.7
# A phrase of the batch fits fairly well anywhere, so its score falls by this factor each time it is used.
_USED_AGAIN = 0.6
_TINY = 1e-7


class Closeness:
    """How much nearer the spans a word lies after a prefix than in random records, in mean deviations."""

    def __init__(self, decoder: Decoder, spans: Sequence[Span], tokens: torch.Tensor) -> None:
        self.decoder, self.tokens, self._spans = decoder, tokens, spans
        levels = torch.stack([self._levels(decoder.in_random_records(tokens)) for _ in range(_DRAWS)])
        self._usual = levels.median(0).values
        self._spread = (levels - self._usual).abs().mean((0, 2))[:, None].clamp_min(_TINY)

    def openings(self, count: int) -> list[Prefix]:
        levels = self._levels(self.decoder.following(Prefix(), self.tokens)).mean(0)
        nearest = self.tokens[levels.argsort()[:count]]
        return [self.decoder.extended(Prefix(), token) for token in nearest.tolist()]

    def after(self, prefix: Prefix) -> torch.Tensor:
        """One score a word."""
        rough = self._scores(prefix, torch.arange(len(self.tokens), device=self.tokens.device), _FIRST_LAYERS)
        best = rough.topk(min(_FINALISTS, len(rough))).indices
        scores = torch.zeros_like(rough).index_put_((best,), self._scores(prefix, best, len(self._spans)))
        # A copy of the first token has nearly its state.
        return scores.masked_fill((self.tokens == prefix.tokens[0]) & (len(set(prefix.tokens)) == 1), 0).cpu()

    def _scores(self, prefix: Prefix, words: torch.Tensor, depth: int) -> torch.Tensor:
        """A deeper layer depends more on the prefix, and counts for more."""
        levels = self._levels(self.decoder.first_layers(depth).following(prefix, self.tokens[words]))
        weights = torch.arange(1, len(levels) + 1).to(levels)
        return weights @ ((self._usual[:depth, words] - levels) / self._spread[:depth]) / weights.sum()

    def _levels(self, activations: Iterable[torch.Tensor]) -> torch.Tensor:
        layers = zip(self._spans, activations, strict=False)
        return torch.stack([span.distance(span.units(each)) for span, each in layers]).clamp_min(_TINY).log()


class _Growing(NamedTuple):
    prefix: Prefix
    scores: tuple[float, ...] = ()


def grow_nearest(
    closeness: Closeness, records: int, longest: int, most_tokens: int, context: AttackContext
) -> list[Recovered]:
    """Confidence is a record's mean score, as a share of twice the typical one."""
    growing = list(map(_Growing, closeness.openings(_OPENINGS * records)))
    ended: list[_Growing] = []
    taken: list[float] = []
    tokens = closeness.tokens.tolist()
    followers: dict[int, Counter[int]] = {token: Counter() for token in tokens}
    for position in range(1, longest):
        if not growing or len(taken) >= most_tokens or context.out_of_time():
            break
        scores = torch.stack([closeness.after(each.prefix) for each in growing])
        for row, each in enumerate(growing):
            # A word fits nearly as well after itself as after its true prefix.
            scores[row, tokens.index(each.prefix.tokens[-1])] *= _USED_AGAIN**2
            for column, uses in followers[each.prefix.tokens[-1]].items():
                scores[row, column] *= _USED_AGAIN**uses
        typical = statistics.median(taken or scores.amax(1).topk(min(records, len(scores))).values.tolist())
        chosen = _chosen(scores, typical)[: records - len(ended)]
        going_on = {row for row, _ in chosen}
        ended += [each for row, each in enumerate(growing) if row not in going_on and position > 1]
        earlier, growing = growing, []
        for row, column in chosen[: records - len(ended)]:
            prefix, own = earlier[row]
            taken.append(float(scores[row, column]))
            followers[prefix.tokens[-1]][column] += 1
            growing.append(_Growing(closeness.decoder.extended(prefix, tokens[column]), (*own, taken[-1])))
        context.progress(len(taken), most_tokens)
    found = [
        uncertified(
            list(prefix.tokens), max(0.0, statistics.fmean(own) / (2 * statistics.median(taken) or 1))
        )
        for prefix, own in (*ended, *growing)
        if own
    ]
    return sorted(found, key=lambda each: -each.confidence)


def _chosen(scores: torch.Tensor, typical: float) -> list[tuple[int, int]]:
    """Pairs of a prefix and a word: one for each prefix that goes on, best first, and then the branches."""
    count, ends = scores.shape[1], scores.new_full((len(scores), len(scores)), _GOES_ON * typical)
    options = torch.cat([scores, _BRANCHES * scores, ends], 1)
    pairs = zip(
        *(each.tolist() for each in linear_sum_assignment(options.numpy(), maximize=True)), strict=True
    )
    chosen = sorted(
        ((row, column % count) for row, column in pairs if column < 2 * count), key=lambda pair: -scores[pair]
    )
    best, owners = scores.max(0)
    best[[column for _, column in chosen]] = 0
    left = [column for column in best.argsort(descending=True).tolist() if best[column] > _BRANCHES * typical]
    return chosen + [(int(owners[column]), column) for column in left]
