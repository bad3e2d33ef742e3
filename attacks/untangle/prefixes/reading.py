"""From a decoder's update to its records."""

from collections.abc import Sequence

from attacks._engine.tokens import leaked_tokens
from attacks.untangle.certify import Recovered
from attacks.untangle.gradients import Gradients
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
_INEXACT = (
    "The update has too many tokens, dropout or noise for its spans to prove a record, so each went on with its"
    " likeliest word. This may understate the leak."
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
    rank = max(len(span.basis) for span in spans[:exact_depth])
    if _ACCOUNTED_FOR * rank <= len(prefixes) <= rank:
        whole = with_last_tokens(leaves(prefixes), model, view)
        return [Recovered(list(each), 1.0, certified=True) for each in whole], []
    rows = leaked_tokens(view, adaptive=True)
    if rows is not None and rows.complete:
        tokens = rows.indices.to(decoder.device)
    closeness = Closeness(decoder, spans, words, tokens, in_doubt)
    return grow_nearest(closeness, records, in_doubt, context), [_INEXACT]
