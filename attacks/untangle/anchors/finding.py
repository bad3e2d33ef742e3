"""Which occurrences of a batch can serve as anchors."""

import torch
import torch.nn.functional as F

from attacks.untangle.anchors.equation import Anchors, Equation, whitener
from attacks.untangle.anchors.splitting import Split, from_embeddings, from_feed_forward, split
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import EmbeddingRows, Placement

# A token is an anchor if this share of its row comes from one position.
_MIN_SHARE = 0.7
# Where dropout's masks give exact anchors, any other anchor's placement must be this likely.
_MIN_PROBABILITY = 0.8
# Limits for time and memory: on anchors, anchors * positions, and records * tokens * positions.
_MAX_ANCHORS, _MAX_SWEPT, _MAX_BELIEFS = 900, 120_000, 200_000_000
# With more distinct tokens than this multiple of the width, their rows cannot be told apart.
_MAX_TOKENS_PER_WIDTH = 3
# The estimated output gradients are noisy, so they are multiplied by this.
_SHRINKAGE, _SHRINKAGE_IF_DISTORTED = 0.8, 0.4


def find_anchors(
    gradients: Gradients,
    tables: EmbeddingRows | None,
    placement: Placement,
    draft: Draft,
    special: SpecialTokens,
) -> tuple[Equation, Anchors] | None:
    """None where the first layer's attention cannot be read, or anchors are fewer than `draft`'s records."""
    encoder, layer, records = gradients.encoder, gradients.encoder.layers[0], len(draft.records())
    needed = [*encoder.readers, *([] if tables else [layer.contract])]
    is_plain = encoder.readers == [layer.query, layer.key, layer.value] and not encoder.shares_layers
    is_small = len(placement.tokens) <= _MAX_TOKENS_PER_WIDTH * encoder.width
    if not (is_plain and is_small and all(map(gradients.has, needed))):
        return None
    if records < 2 or records * placement.probs.numel() > _MAX_BELIEFS:
        return None
    counts = (placement.probs * ~placement.exact + placement.rates).double()
    energies = tables.rows.square().sum(1) if tables else torch.cat([counts.sum(1), counts.sum(0)])
    all_rows = split(gradients, placement, energies)
    chosen, rows, positions = _chosen(placement, all_rows, special)
    if len(rows) < records:
        return None
    tokens, anchor_rows = placement.tokens[rows], all_rows.select(chosen)
    inputs, deviations = encoder.embed(tokens, positions), encoder.deviations(tokens, positions)
    if known := placement.unmasked:
        unmasked = chosen - len(placement.tokens)
        inputs[unmasked >= 0] = known.inputs[unmasked[unmasked >= 0]]
    if tables:
        output_grads, null_direction = from_embeddings(gradients, tables.rows[rows], anchor_rows, inputs)
        output_grads *= deviations
    else:
        output_grads = from_feed_forward(gradients, draft, tokens, positions, inputs)
        null_direction = torch.zeros_like(output_grads)
    output_grads *= _SHRINKAGE_IF_DISTORTED if gradients.is_distorted(layer.value) else _SHRINKAGE
    query_grads, value_grads = (
        layer.split(grads * deviations / anchor_rows.signal_share[:, None])
        for grads in (anchor_rows.query, anchor_rows.value)
    )
    keys = layer.keys_and_values(encoder.embed(draft.tokens, draft.positions))[0]
    centre = keys.mean(1, keepdim=True)
    white = whitener(keys - centre, F.normalize(query_grads, dim=2, eps=1e-30))
    # Attention divides its logits by the root of a head's width.
    query_grads = query_grads @ white * keys.shape[2] ** 0.5
    sizes = query_grads.double().norm(dim=(0, 2), keepdim=True).float()
    sizes = torch.where(sizes > 0, sizes, output_grads.norm(dim=1, keepdim=True)).clamp_min(1e-30)
    return Equation(encoder, placement.tokens, centre, white), Anchors(
        rows=rows,
        positions=positions,
        queries=layer.queries(inputs),
        query_grads=query_grads / sizes,
        output_grads=layer.split(output_grads) / sizes,
        null_direction=layer.split(null_direction),
        value_grads=value_grads / sizes,
        sizes=sizes / sizes.median(),
    )


def _chosen(
    placement: Placement, all_rows: Split, special: SpecialTokens
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The split's least noisy rows that have one position: their indices, token rows and positions."""
    shares, positions = placement.shares.max(1)
    rows = torch.arange(len(shares), device=shares.device)
    if known := placement.unmasked:
        shares *= (placement.probs[rows, positions] > _MIN_PROBABILITY) & ~placement.exact[rows, positions]
        shares = F.pad(shares, (0, len(known.rows)), value=1)
        rows, positions = torch.cat([rows, known.rows]), torch.cat([positions, known.positions])
    usable = (shares > _MIN_SHARE) & (positions > 0) & (positions < placement.longest - 1)
    usable &= ~torch.isin(placement.tokens[rows], rows.new_tensor(special))
    usable &= (all_rows.signal_share > 0) & all_rows.value.any(1)
    count = min(_MAX_ANCHORS, _MAX_SWEPT // placement.longest, int(usable.sum()))
    chosen = (usable * shares * all_rows.signal_share).topk(count).indices
    return chosen, rows[chosen], positions[chosen]
