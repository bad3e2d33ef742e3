"""Every prefix whose activations lie in all spans. That is the batch, while it has fewer tokens than a span
has room for, and neither dropout nor noise has moved them.
"""

from collections.abc import Sequence

import torch

from attacks.untangle.certify import SPAN_TOLERANCE
from attacks.untangle.prefixes.decoder import Decoder, Prefix
from attacks.untangle.prefixes.words import Words
from attacks.untangle.spans import Span
from fedsim import AttackContext

Tokens = tuple[int, ...]
# How often a record's first token may stand in a row.
_LONGEST_RUN = 8


def grow_exactly(
    decoder: Decoder, spans: Sequence[Span], words: Words, longest: int, context: AttackContext
) -> set[Tokens]:
    """The prefixes of all lengths. Each takes up one dimension of a span."""
    rank, found, growing = max(len(span.basis) for span in spans), set[Tokens](), [Prefix()]
    for position in range(longest):
        # More prefixes than dimensions show a span so full that it holds anything.
        if not growing or len(found) > rank or context.out_of_time():
            break
        tokens = words.at(position)
        growing = [
            decoder.extended(prefix, token)
            for prefix in (growing if len(tokens) else ())
            for token in _inside(decoder, spans, prefix, tokens)[: rank + 1]
            if position < _LONGEST_RUN or not is_a_run(decoder, (*prefix.tokens, token))
        ][: rank + 1]
        found.update(each.tokens for each in growing if not is_a_run(decoder, each.tokens))
        context.progress(len(found), rank)
    return found


def _inside(decoder: Decoder, spans: Sequence[Span], prefix: Prefix, tokens: torch.Tensor) -> list[int]:
    """The first layer alone rules out most tokens."""
    for depth in (1, len(spans)):
        layers = zip(spans[:depth], decoder.following(prefix, tokens), strict=False)
        distances = torch.stack([span.distance(span.units(activations)) for span, activations in layers])
        if not len(tokens := tokens[distances.amax(0) < SPAN_TOLERANCE]):
            break
    return tokens.tolist()


def is_a_run(decoder: Decoder, tokens: Tokens) -> bool:
    """Under rotary positions, copies of a first token all have its state. Only what follows shows."""
    return not decoder.has_positions and len(tokens) > 1 and len(set(tokens)) == 1


def leaves(prefixes: set[Tokens]) -> list[Tokens]:
    """Those that no other continues, longest first."""
    inner = {each[:end] for each in prefixes for end in range(len(each))}
    return sorted(prefixes - inner, key=lambda each: (-len(each), each))
