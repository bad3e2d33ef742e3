"""Which occurrences of a batch can serve as anchors."""

import torch
import torch.nn.functional as F

from attacks.untangle.anchors.equation import Anchors, Equation, whitener
from attacks.untangle.anchors.splitting import Split, from_embeddings, from_feed_forward, split
from attacks.untangle.draft import Draft, SpecialTokens
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import EmbeddingRows, Placement

# A token is an anchor if this share of its row comes from one position.
_ALONE = 0.7
# Where masks give exact anchors, any other's place must be this likely.
_SURE = 0.8
# For time and memory: anchors, those times the positions, and records times tokens times positions.
_MOST_ANCHORS, _MOST_SWEPT, _MOST_BELIEFS = 900, 120_000, 200_000_000
# With more distinct tokens than this multiple of the width, their rows cannot be told apart.
_MOST_TOKENS = 3
# The share of an output gradient that is taken to be right.
_TRUST, _TRUST_IF_DISTORTED = 0.8, 0.4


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
    is_small = len(placement.tokens) <= _MOST_TOKENS * encoder.width
    if not (is_plain and is_small and all(map(gradients.has, needed))):
        return None
    if records < 2 or records * placement.probs.numel() > _MOST_BELIEFS:
        return None
    counts = (placement.probs * ~placement.exact + placement.rates).double()
    energies = tables.rows.square().sum(1) if tables else torch.cat([counts.sum(1), counts.sum(0)])
    everyone = split(gradients, placement, energies)
    chosen, rows, positions = _chosen(placement, everyone, special)
    if len(rows) < records:
        return None
    tokens, own = placement.tokens[rows], everyone.select(chosen)
    inputs, deviations = encoder.embed(tokens, positions), encoder.deviations(tokens, positions)
    if known := placement.unmasked:
        unmasked = chosen - len(placement.tokens)
        inputs[unmasked >= 0] = known.inputs[unmasked[unmasked >= 0]]
    if tables:
        output_grads, slack = from_embeddings(gradients, tables.rows[rows], own, inputs)
        output_grads *= deviations
    else:
        output_grads = from_feed_forward(gradients, draft, tokens, positions, inputs)
        slack = torch.zeros_like(output_grads)
    output_grads *= _TRUST_IF_DISTORTED if gradients.is_distorted(layer.value) else _TRUST
    query_grads, value_grads = (
        layer.split(each * deviations / own.purity[:, None]) for each in (own.query, own.value)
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
        slack=layer.split(slack),
        value_grads=value_grads / sizes,
        sizes=sizes / sizes.median(),
    )


def _chosen(
    placement: Placement, everyone: Split, special: SpecialTokens
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The purest rows of the split that have one position, with their tokens' rows and those positions."""
    shares, positions = placement.shares.max(1)
    rows = torch.arange(len(shares), device=shares.device)
    if known := placement.unmasked:
        shares *= (placement.probs[rows, positions] > _SURE) & ~placement.exact[rows, positions]
        shares = F.pad(shares, (0, len(known.rows)), value=1)
        rows, positions = torch.cat([rows, known.rows]), torch.cat([positions, known.positions])
    usable = (shares > _ALONE) & (positions > 0) & (positions < placement.longest - 1)
    usable &= ~torch.isin(placement.tokens[rows], rows.new_tensor(special))
    usable &= (everyone.purity > 0) & everyone.value.any(1)
    count = min(_MOST_ANCHORS, _MOST_SWEPT // placement.longest, int(usable.sum()))
    chosen = (usable * shares * everyone.purity).topk(count).indices
    return chosen, rows[chosen], positions[chosen]
