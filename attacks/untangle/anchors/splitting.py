"""Each token's own gradients in the first layer, out of the sums that the update holds."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from attacks.untangle.draft import Draft
from attacks.untangle.gradients import Gradients
from attacks.untangle.placement import Placement

# The ridge of the split, as a share of the blur, and its bounds in one step and in several.
_RIDGE, _LARGEST_RIDGE, _LEAST_RIDGE, _LEAST_RIDGE_IN_STEPS = 0.5, 0.5, 1e-13, 1e-4
# How many directions of drift are looked for, and the most of a row that lies along them by rights.
_MOST_DRIFTS, _ALONG_DRIFTS = 8, 0.3
# The usual size of what reaches an input through its value, as a share of all that does.
_THROUGH_VALUE = 0.4
_ACTIVATION_RIDGE, _UNIT_FLOOR = 0.3, 0.02
# Attention among a draft's slots takes memory with their square.
_MOST_OTHERS = 2000


class Split(NamedTuple):
    """One row for each token, and then one for each occurrence whose dropout mask is known.

    A row sums the gradients of its occurrences, each over the deviation of its word plus its position.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    # The share of a row that is its own.
    purity: torch.Tensor

    def select(self, index: torch.Tensor) -> "Split":
        return Split(*(field[index] for field in self))


def split(gradients: Gradients, placement: Placement, energies: torch.Tensor) -> Split:
    """Exact while tokens and positions are fewer than the model is wide.

    Beyond that, and under a blur, it is the likeliest split for tokens and positions of these `energies`.
    """
    encoder, steps = gradients.encoder, gradients.view.training.steps
    words, bias = encoder.words[placement.tokens].double(), encoder.norm_bias.double()
    atoms = encoder.as_inputs(torch.cat([encoder.position_rows[: placement.longest], words]))
    energies = energies.roll(placement.longest)
    if known := placement.unmasked:
        deviations = encoder.deviations(placement.tokens[known.rows], known.positions)
        atoms = torch.cat([atoms, (known.inputs - bias) * deviations])
        energies = F.pad(energies, (0, len(deviations)), value=1)
    rows = []
    for part in encoder.readers:
        gradient, covariance = gradients.centred(part, bias), atoms.T @ (atoms * energies[:, None])
        least = _LEAST_RIDGE_IN_STEPS if steps > 1 else _LEAST_RIDGE
        ridge = min(_RIDGE * gradients.blur(part), _LARGEST_RIDGE) + least
        covariance.diagonal().add_(ridge * covariance.diagonal().mean())
        if not gradients.can_centre(part):
            covariance += energies.sum() * torch.outer(bias, bias)
        inverse = (torch.linalg.solve(covariance, atoms.T).T * energies[:, None])[placement.longest :]
        own = inverse @ gradient.T
        if steps > 1:
            own = _without_drift(own, torch.linalg.solve(covariance, gradient.T).T, steps)
        rows.append(own.float())
    query, key, value = rows
    return Split(query, key, value, (inverse * atoms[placement.longest :]).sum(1).float())


def _without_drift(rows: torch.Tensor, unexplained: torch.Tensor, steps: int) -> torch.Tensor:
    """Between steps the embeddings move, all alike. That adds a few directions, which drown faint rows."""
    drifts = torch.svd_lowrank(unexplained, min(steps - 1, _MOST_DRIFTS), niter=4)[0]
    along = rows @ drifts @ drifts.T
    excess = 1 - _ALONG_DRIFTS * (rows - along).norm(dim=1) / along.norm(dim=1).clamp_min(1e-30)
    return rows - along * excess.clamp_min(0)[:, None]


def from_embeddings(
    gradients: Gradients, table_rows: torch.Tensor, own: Split, inputs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows at the attention's output, and the direction in which each is not known.

    What reaches an input is what left the attention's output, plus what passed the query, key and value.
    """
    encoder = gradients.encoder
    parts = [*encoder.readers, encoder.layers[0].attention_output]
    *weights, output = (part.get_parameter("weight") for part in parts)
    passed = [rows @ weight for rows, weight in zip(own[:3], weights, strict=True)]
    reached = table_rows.float() / encoder.norm.weight
    if gradients.view.imitate:
        sizes = passed[2].norm(dim=1) / own.purity / _THROUGH_VALUE
        reached = F.normalize(reached, eps=1e-30) * sizes[:, None]
    # LayerNorm hides two directions. The wanted gradient sums to zero, which gives one of them back.
    even = 1 / encoder.norm.weight
    left, hidden = (
        each - each.sum(1, keepdim=True) / even.sum() * even
        for each in (reached - sum(passed), (inputs - encoder.norm_bias) * even**2)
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
        others.select(torch.randperm(others.size, device=tokens.device)[:_MOST_OTHERS])
        if others.size > _MOST_OTHERS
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
    mean, scale = activations.mean(0), 1 / (activations.std(0) + _UNIT_FLOOR)
    units = (activations - mean) * scale
    gram = units @ units.T
    gram.diagonal().add_(_ACTIVATION_RIDGE * gram.diagonal().median())
    grads = torch.linalg.solve(gram, units @ (gradients.centred(layer.contract, mean) * scale).T)
    return torch.autograd.grad(output, attended, grads)[0][: len(tokens)]
