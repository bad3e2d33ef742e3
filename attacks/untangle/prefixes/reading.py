"""From a decoder's update to its records."""

from collections.abc import Sequence

from torch import nn

from attacks._engine.tokens import leaked_tokens
from attacks.untangle.certify import Recovered, uncertified
from attacks.untangle.gradients import Gradients, row_space
from attacks.untangle.prefixes.best_first import pursue_records
from attacks.untangle.prefixes.decoder import Decoder
from attacks.untangle.prefixes.exact import Tokens, grow_exactly, leaves
from attacks.untangle.prefixes.last_tokens import with_last_tokens
from attacks.untangle.prefixes.words import Words, pursue_words
from attacks.untangle.reading import read_spans
from fedsim import AttackContext, Model, NotApplicable

# The batch is read once the prefixes account for this share of a span. Rounding may add a few directions.
_ACCOUNTED_FOR = 0.9
# Where the end of a record is in doubt, no more positions are tried.
_LONGEST_IN_DOUBT = 256
_INEXACT = (
    "The update has too many tokens, dropout or noise for its spans to prove a record, so these are the ones"
    " that fit best. This may understate the leak."
)


def read_prefixes(
    gradients: Gradients, model: Model, records: int, longest: int, exact_depth: int, context: AttackContext
) -> tuple[Sequence[Recovered], list[str]]:
    """The records, and any notes."""
    decoder, view = gradients.encoder, gradients.view
    assert isinstance(decoder, Decoder)
    words, longest = Words(gradients), min(longest, len(decoder.position_rows))
    if not words.rank:
        return [], ["No token stands above the noise."]
    in_doubt = min(longest, _LONGEST_IN_DOUBT)
    tokens = words.nearest(in_doubt)
    first, sample = decoder.first_layers(exact_depth), tokens.repeat(1 + _LONGEST_IN_DOUBT // len(tokens))
    if not (spans := read_spans(gradients, first, lambda: first.in_random_records(sample))):
        raise NotApplicable("no gradient shows what the first layers put out. Try confirm.")

    def certified(found: Sequence[Tokens]) -> list[Recovered]:
        return [Recovered(list(each), 1.0, certified=True) for each in with_last_tokens(found, model, view)]

    room = max(len(span.basis) for span in spans)
    rank = _rank_of_adapters(gradients, decoder.span_layers[0]) or room
    # A span that is full no longer counts the tokens.
    is_full = rank >= min(decoder.width - 2, room if decoder.outputs else decoder.width)
    if decoder.outputs or not is_full:
        prefixes = grow_exactly(first, spans, words, longest, context)
        if prefixes and _ACCOUNTED_FOR * rank <= len(prefixes) <= room:
            return certified(leaves(prefixes)), []
    if (rows := leaked_tokens(view, adaptive=True)) is not None and rows.complete:
        tokens = rows.indices.to(decoder.device)
    elif words.is_full and len(pursued := pursue_words(gradients, in_doubt, context)):
        tokens = pursued
    most = records * in_doubt if is_full else rank
    paths, is_explained = pursue_records(gradients, tokens, in_doubt, most, context)
    if is_explained:
        return certified([each for each, _ in paths]), []
    return [uncertified(list(each), gain / paths[0][1]) for each, gain in paths[:records]], [_INEXACT]


def _rank_of_adapters(gradients: Gradients, layers: list[nn.Module]) -> int:
    """Their span keeps the directions of rounding errors too. 0 without adapters."""
    return (
        0 if gradients.adapters(layers) is None else len(row_space(*gradients.of_inputs(layers)).directions)
    )
