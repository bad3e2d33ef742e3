"""Growing the tree of a batch's prefixes, always by those that explain the gradient best."""

from collections.abc import Sequence

import torch

from attacks.untangle.encoder import TOKENS_AT_ONCE
from attacks.untangle.gradients import Gradients
from attacks.untangle.prefixes.decoder import Decoder, Prefix
from attacks.untangle.prefixes.exact import Tokens, is_a_run
from attacks.untangle.prefixes.pursuit import CLEARLY_TRUE, Pursuit
from fedsim import AttackContext

# Candidates that wait for their turn. It bounds the memory.
_MOST_WAITING = 6000
# It takes as many of the first layers as have this many features together.
_FEATURES = 3072
# Tokens of random records, for each of those features.
_TOKENS_A_FEATURE = 2


def pursue_records(
    gradients: Gradients, words: torch.Tensor, longest: int, most: int, context: AttackContext
) -> tuple[list[tuple[Tokens, float]], bool]:
    """The records with their gains, best first, and whether they explain the gradient."""
    assert isinstance(gradients.encoder, Decoder)
    width = gradients.of_inputs(gradients.encoder.span_layers[0])[0].shape[1]
    decoder = gradients.encoder.first_layers(max(1, _FEATURES // width))
    wanted = _TOKENS_A_FEATURE * width * len(decoder.layers)
    sample = words.repeat(1 + wanted // len(words))[:wanted].split(TOKENS_AT_ONCE)
    typical = [torch.cat(each) for each in zip(*map(decoder.in_random_records, sample), strict=True)]
    pursuit = Pursuit(gradients, decoder.span_layers, typical)
    if not (prefixes := _grow(decoder, pursuit, words, longest, min(most, width), context)):
        return [], False
    strengths = pursuit.strengths()
    gains = (strengths / CLEARLY_TRUE).log() if pursuit.is_explained else strengths.log1p()
    return best_paths(prefixes, gains.tolist()), pursuit.is_explained


def _grow(
    decoder: Decoder, pursuit: Pursuit, words: torch.Tensor, longest: int, most: int, context: AttackContext
) -> list[Tokens]:
    """At most `most` prefixes, in the order of the pursuit's picks."""
    found, parents, waiting = list[Tokens](), [Prefix()], list[tuple[Prefix, int]]()
    activations: list[torch.Tensor] = []
    while len(found) < most and not context.out_of_time():
        parts = [activations] if waiting else []
        for parent in parents:
            tokens = [each for each in words.tolist() if not is_a_run(decoder, (*parent.tokens, each))]
            parts.append(list(decoder.following(parent, words.new_tensor(tokens))))
            waiting += [(parent, token) for token in tokens]
        if not waiting:
            break
        activations = [torch.cat(layer) for layer in zip(*parts, strict=True)]
        ranking = pursuit.rank(activations)[:_MOST_WAITING]
        if not (picks := pursuit.pick(activations, ranking)):
            break
        grown = [decoder.extended(*waiting[place]) for place in picks]
        found += [each.tokens for each in grown]
        # Such a copy shows only in what follows it.
        doubled = [
            decoder.extended(each, each.tokens[0])
            for each in grown
            if len(each.tokens) == 1 and is_a_run(decoder, 2 * each.tokens)
        ]
        parents = [each for each in (*grown, *doubled) if len(each.tokens) < longest]
        rest = [place for place in ranking.tolist() if place not in picks]
        waiting, activations = [waiting[place] for place in rest], [each[rest] for each in activations]
        context.progress(len(found), most)
    return found


def best_paths(prefixes: Sequence[Tokens], gains: Sequence[float]) -> list[tuple[Tokens, float]]:
    """From the root, with their gains, best first. What a path shares with a better one gains it nothing."""
    left, paths = dict(zip(prefixes, gains, strict=True)), []
    while left:
        totals: dict[Tokens, float] = {}
        for prefix in sorted(left, key=len):
            totals[prefix] = totals.get(prefix[:-1], 0) + left[prefix]
        best = max(totals, key=totals.__getitem__)
        if totals[best] <= 0:
            break
        paths.append((best, totals[best]))
        for end in range(len(best)):
            left.pop(best[: end + 1], None)
    return paths
