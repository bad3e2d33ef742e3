"""The labels of a guess: granted, or inferred from the head's bias gradient and then learned."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from attacks._engine.guess import Frame
from fedsim import View
from fedsim.data.encoding import IGNORED
from fedsim.models import Model

# So far below the others that softmax gives exactly 0, and no gradient: such a label stays as it is.
_RULED_OUT = -1e4
_LEANING = 3.0
_UNLABELLED_SHARE = 0.15
_PROBES = 4


def fixed_labels(classes: torch.Tensor, class_count: int) -> torch.Tensor:
    """Logits that stand for these classes for good. `class_count` itself means "not labelled"."""
    return (1 - F.one_hot(classes, class_count + 1).float()) * _RULED_OUT


def granted_labels(
    labels: Sequence[Sequence[int]], frame: Frame, per_token: bool, class_count: int
) -> torch.Tensor:
    width = frame.attention.shape[1] if per_token else 1
    rows = [[*row, *[IGNORED] * width][:width] for row in labels]
    classes = torch.tensor(rows, device=frame.attention.device)
    classes = classes.masked_fill(
        (classes == IGNORED) | (per_token & ~frame.attention[:, :width]), class_count
    )
    return fixed_labels(classes, class_count)


def inferred_labels(
    view: View, frame: Frame, per_token: bool, model: Model, tokens: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    """Where the search starts. The label of a lone record is certain (Zhao et al., 2020), and stays fixed."""
    class_count, records = model.config.num_labels, len(frame.lengths)
    shares, lowest = _class_shares(view, frame, per_token, model, tokens, generator)
    if per_token:
        start = torch.cat([shares * (1 - _UNLABELLED_SHARE), shares.new_tensor([_UNLABELLED_SHARE])])
        unlabelled = fixed_labels(torch.full_like(frame.is_text, class_count, dtype=torch.long), class_count)
        return torch.where(frame.is_text[..., None], (start + 1e-3).log(), unlabelled)
    if records == 1 and lowest is not None:
        return fixed_labels(torch.tensor([[lowest]], device=shares.device), class_count)
    marks = (torch.arange(records, device=shares.device) + 0.5) / records
    classes = torch.searchsorted(shares.cumsum(0), marks).clamp_max(class_count - 1)
    start = _LEANING * F.one_hot(classes, class_count).float()
    return F.pad(start, (0, 1), value=_RULED_OUT)[:, None]


@torch.no_grad()
def _class_shares(
    view: View, frame: Frame, per_token: bool, model: Model, tokens: torch.Tensor, generator: torch.Generator
) -> tuple[torch.Tensor, int | None]:
    """The bias gradient is the mean prediction less the mean label, and made-up text predicts much alike.

    Also returns the class with the lowest gradient, where that can be trusted.
    """
    width = frame.lengths[0]
    ids = tokens[torch.randint(len(tokens), (_PROBES, width), generator=generator).to(tokens.device)]
    made_up = torch.where(
        frame.is_text[0, :width, None], model.get_input_embeddings().weight[ids], frame.embeddings[0, :width]
    )
    predicted = model(inputs_embeds=made_up).logits.softmax(-1).flatten(0, -2).mean(0)
    name = f"{view.family.output_layer(view.update)}.bias"
    if name not in view.update:
        return predicted, None
    bias = view.update[name].to(predicted.device)
    lowest = int(bias.argmin()) if -float(bias.min()) > 3 * view.noise.get(name, 0.0) else None
    if view.unknown_scale or view.imitate:
        # The size of the gradient is lost, so take the largest that leaves no share below zero.
        bias = bias / (bias / predicted).max().clamp_min(1e-30) if bias.max() > 0 else bias
    shares = (predicted - bias).clamp_min(1e-6)
    return shares / shares.sum(), lowest
