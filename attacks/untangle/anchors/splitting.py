"""Each token's own gradients in the first layer, out of the sums that the update holds."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from attacks.untangle.draft import Draft
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import Placement
from attacks.untangle.spans import FEATURE_FLOOR

# The split's ridge: a multiple of the noise ratio with a cap, plus a floor for one step or several.
_RIDGE, _MAX_RIDGE, _MIN_RIDGE, _MIN_RIDGE_IN_STEPS = 0.5, 0.5, 1e-13, 1e-4
# The most directions of drift that are removed, and how much of a row may lie along them without drift.
_MAX_DRIFTS, _MAX_DRIFT_SHARE = 8, 0.3
# The typical share of an input's gradient that arrives through its value.
_THROUGH_VALUE = 0.4
_ACTIVATION_RIDGE = 0.3
# Attention among a draft's slots takes memory with their square.
_MAX_OTHERS = 2000


class Split(NamedTuple):
    """One row for each token, and then one for each occurrence whose dropout mask is known.

    A row sums the gradients of its occurrences, each over the deviation of its word plus its position.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    # The share of a row that comes from its own token.
    signal_share: torch.Tensor

    def select(self, index: torch.Tensor) -> "Split":
        return Split(*(field[index] for field in self))


def split(gradients: Gradients, placement: Placement, energies: torch.Tensor) -> Split:
    """Exact while tokens and positions are fewer than the model is wide.

    Beyond that, and under noise, it is the likeliest split for tokens and positions of these `energies`.
    """
    encoder, steps = gradients.encoder, gradients.view.training.steps
    words, bias = encoder.vectors(placement.tokens).double(), encoder.norm_bias.double()
    atoms = encoder.as_inputs(torch.cat([encoder.position_rows[: placement.longest], words]))
    energies = energies.roll(placement.longest)
    if known := placement.unmasked:
        deviations = encoder.deviations(placement.tokens[known.rows], known.positions)
        atoms = torch.cat([atoms, (known.inputs - bias) * deviations])
        energies = F.pad(energies, (0, len(deviations)), value=1)
    rows = []
    for part in encoder.readers:
        gradient, covariance = gradients.centred(part, bias), atoms.T @ (atoms * energies[:, None])
        least = _MIN_RIDGE_IN_STEPS if steps > 1 else _MIN_RIDGE
        ridge = min(_RIDGE * gradients.noise_ratio(part), _MAX_RIDGE) + least
        covariance.diagonal().add_(ridge * covariance.diagonal().mean())
        if not gradients.can_centre(part):
            covariance += energies.sum() * torch.outer(bias, bias)
        inverse = (torch.linalg.solve(covariance, atoms.T).T * energies[:, None])[placement.longest :]
        token_rows = inverse @ gradient.T
        if steps > 1:
            token_rows = _without_drift(token_rows, torch.linalg.solve(covariance, gradient.T).T, steps)
        rows.append(token_rows.float())
    query, key, value = rows
    return Split(query, key, value, (inverse * atoms[placement.longest :]).sum(1).float())


def _without_drift(rows: torch.Tensor, unexplained: torch.Tensor, steps: int) -> torch.Tensor:
    """The embeddings drift together between steps. That adds a few directions, which swamp small rows."""
    drifts = torch.svd_lowrank(unexplained, min(steps - 1, _MAX_DRIFTS), niter=4)[0]
    along = rows @ drifts @ drifts.T
    excess = 1 - _MAX_DRIFT_SHARE * (rows - along).norm(dim=1) / along.norm(dim=1).clamp_min(1e-30)
    return rows - along * excess.clamp_min(0)[:, None]


def from_embeddings(
    gradients: Gradients, table_rows: torch.Tensor, anchor_rows: Split, inputs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients at the attention's output, and the direction in which each is not known.

    An input's gradient is the residual connection's, plus those through the query, key and value.
    """
    encoder = gradients.encoder
    parts = [*encoder.readers, encoder.layers[0].attention_output]
    *weights, output = (part.get_parameter("weight") for part in parts)
    passed = [rows @ weight for rows, weight in zip(anchor_rows[:3], weights, strict=True)]
    reached = table_rows.float() / encoder.norm.weight
    if gradients.view.imitate:
        sizes = passed[2].norm(dim=1) / anchor_rows.signal_share / _THROUGH_VALUE
        reached = F.normalize(reached, eps=1e-30) * sizes[:, None]
    # LayerNorm hides two directions. The wanted gradient sums to zero, which gives one of them back.
    even = 1 / encoder.norm.weight
    left, hidden = (
        rows - rows.sum(1, keepdim=True) / even.sum() * even
        for rows in (reached - sum(passed), (inputs - encoder.norm_bias) * even**2)
    )
    hidden = F.normalize(hidden)
    left -= (left * hidden).sum(1, keepdim=True) * hidden
    return left @ output, hidden @ output


def from_feed_forward(
    gradients: Gradients, draft: Draft, tokens: torch.Tensor, positions: torch.Tensor, inputs: torch.Tensor
) -> torch.Tensor:
    """The gradients at the attention's output: the feed-forward one, regressed on a draft and passed back."""
    encoder, layer = gradients.encoder, gradients.encoder.layers[0]
    others = draft.select(
        ~((draft.tokens[:, None] == tokens) & (draft.positions[:, None] == positions)).any(1)
    )
    others = (
        others.select(torch.randperm(others.size, device=tokens.device)[:_MAX_OTHERS])
        if others.size > _MAX_OTHERS
        else others
    )
    inputs = torch.cat([inputs, encoder.embed(others.tokens, others.positions)])
    positions = torch.cat([positions, others.positions])
    keys, values = layer.keys_and_values(inputs)
    logits = layer.scores(layer.queries(inputs), keys, positions, positions)
    attention = logits.add_(draft._replace(positions=positions).any_record().log()).softmax(-1)
    attended = (attention @ values).transpose(0, 1).flatten(1).requires_grad_()
    with torch.enable_grad():
        hidden, activations = layer.feed_forward(inputs, attended)
        output = hidden + layer.contract(activations)
    mean, scale = activations.mean(0), 1 / (activations.std(0) + FEATURE_FLOOR)
    units = (activations - mean) * scale
    gram = units @ units.T
    gram.diagonal().add_(_ACTIVATION_RIDGE * gram.diagonal().median())
    grads = torch.linalg.solve(gram, units @ (gradients.centred(layer.contract, mean) * scale).T)
    return torch.autograd.grad(output, attended, grads)[0][: len(tokens)]
