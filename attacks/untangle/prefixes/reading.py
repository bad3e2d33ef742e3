"""From a decoder's update to its records."""

from collections.abc import Sequence

from torch import nn

from attacks._engine.tokens import leaked_tokens
from attacks.untangle.certify import Recovered
from attacks.untangle.gradients import Gradients, row_space
from attacks.untangle.prefixes.decoder import Decoder
from attacks.untangle.prefixes.exact import grow_exactly, leaves
from attacks.untangle.prefixes.last_tokens import with_last_tokens
from attacks.untangle.prefixes.nearest import Closeness, grow_nearest
from attacks.untangle.prefixes.words import Words
from attacks.untangle.reading import read_spans
from fedsim import AttackContext, Model, NotApplicable

# The batch is read once the prefixes account for this share of a span. Rounding may add a few directions.
_ACCOUNTED_FOR = 0.9
# Where the end of a record is in doubt, no more positions are tried.
_LONGEST_IN_DOUBT = 256
# So many times its rank in tokens are then looked for.
_BEYOND_A_FULL_SPAN = 2
_INEXACT = (
    "The update has too many tokens, dropout or noise for its spans to prove a record, so each went on with"
    " its likeliest word. This may understate the leak."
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
    sample = tokens.repeat(1 + _LONGEST_IN_DOUBT // len(tokens))
    if not (spans := read_spans(gradients, decoder, lambda: decoder.in_random_records(sample))):
        raise NotApplicable("no gradient shows what the first layers put out. Try confirm.")
    prefixes = grow_exactly(decoder.first_layers(exact_depth), spans[:exact_depth], words, longest, context)
    room = max(len(span.basis) for span in spans[:exact_depth])
    rank = _rank_of_adapters(gradients, decoder.span_layers[0]) or room
    if prefixes and _ACCOUNTED_FOR * rank <= len(prefixes) <= room:
        whole = with_last_tokens(leaves(prefixes), model, view)
        return [Recovered(list(each), 1.0, certified=True) for each in whole], []
    rows = leaked_tokens(view, adaptive=True)
    if rows is not None and rows.complete:
        tokens = rows.indices.to(decoder.device)
    # A span that is full no longer counts the tokens.
    is_full = rank >= min(decoder.width - 2, room if decoder.outputs else decoder.width)
    most = _BEYOND_A_FULL_SPAN * rank if is_full else rank
    return grow_nearest(Closeness(decoder, spans, tokens), records, in_doubt, most, context), [_INEXACT]


def _rank_of_adapters(gradients: Gradients, layers: list[nn.Module]) -> int:
    """Their span keeps the directions of rounding errors too. 0 without adapters."""
    if (rows := gradients.adapters(layers)) is None:
        return 0
    return len(row_space(rows, gradients.adapter_noise(layers) / len(rows) ** 0.5).directions)
