"""The labels of a guess: granted, or inferred from the head's bias gradient and then learned."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from attacks._engine.guess import Frame
from fedsim import Batch, Model, Task, View

# So far below the others that softmax gives exactly 0, and no gradient: such a label stays as it is.
_RULED_OUT = -1e4
_LEANING = 3.0
_UNLABELLED_SHARE = 0.15
_PROBES = 4


def fixed_labels(classes: torch.Tensor, class_count: int) -> torch.Tensor:
    """Logits that stand for these classes for good. `class_count` itself means "not labelled"."""
    return (1 - F.one_hot(classes, class_count + 1).float()) * _RULED_OUT


def granted_labels(
    labels: Sequence[Sequence[int]], frame: Frame, per_token: bool, targets: int, class_count: int
) -> torch.Tensor:
    width = frame.attention.shape[1] if per_token else targets
    rows = [[*row, *[Batch.IGNORED] * width][:width] for row in labels]
    classes = torch.tensor(rows, device=frame.attention.device)
    unlabelled = (classes == Batch.IGNORED) | ~frame.attention if per_token else classes == Batch.IGNORED
    return fixed_labels(classes.masked_fill(unlabelled, class_count), class_count)


def inferred_labels(
    view: View, frame: Frame, task: Task, model: Model, tokens: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    """Where the search starts. The label of a lone record is certain (Zhao et al., 2020), and stays fixed."""
    class_count, records = model.config.num_labels, len(frame.lengths)
    logits, bias = _made_up_logits(frame, model, tokens, generator), _bias_gradient(view, model)
    if task.learns_from == "labels":
        return _several_labels(logits.sigmoid().mean(0), bias, records, view)
    shares, lowest = _class_shares(logits.softmax(-1).mean(0), bias, view)
    if task.per_token:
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
def _made_up_logits(
    frame: Frame, model: Model, tokens: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    """The bias gradient is the mean prediction less the mean label, and made-up text predicts much alike."""
    width = frame.lengths[0]
    ids = tokens[torch.randint(len(tokens), (_PROBES, width), generator=generator).to(tokens.device)]
    made_up = torch.where(
        frame.is_text[0, :width, None], model.get_input_embeddings().weight[ids], frame.embeddings[0, :width]
    )
    return model(inputs_embeds=made_up).logits.flatten(0, -2)


def _bias_gradient(view: View, model: Model) -> tuple[torch.Tensor, float] | None:
    """With its noise."""
    name = f"{view.family.output_layer(view.update)}.bias"
    return (view.update[name].to(model.device), view.noise.get(name, 0.0)) if name in view.update else None


def _several_labels(
    predicted: torch.Tensor, sent: tuple[torch.Tensor, float] | None, records: int, view: View
) -> torch.Tensor:
    """Each label is a choice of two. A lone record has those whose gradient is negative."""
    shares = predicted
    if sent is not None:
        bias, noise = sent
        if records == 1 and bias.abs().min() > 3 * noise:
            return fixed_labels((bias < 0).long()[None], 2)
        size = 0.5 / bias.abs().max().clamp_min(1e-30) if view.unknown_scale or view.imitate else len(bias)
        shares = predicted - size * bias
    odds = F.pad(shares.logit(0.05)[:, None], (1, 0))
    return F.pad(odds, (0, 1), value=_RULED_OUT).expand(records, -1, -1)


def _class_shares(
    predicted: torch.Tensor, sent: tuple[torch.Tensor, float] | None, view: View
) -> tuple[torch.Tensor, int | None]:
    """Also returns the class with the lowest gradient, where that can be trusted."""
    if sent is None:
        return predicted, None
    bias, noise = sent
    lowest = int(bias.argmin()) if -float(bias.min()) > 3 * noise else None
    if view.unknown_scale or view.imitate:
        # The size of the gradient is lost, so take the largest that leaves no share below zero.
        bias = bias / (bias / predicted).max().clamp_min(1e-30) if bias.max() > 0 else bias
    shares = (predicted - bias).clamp_min(1e-6)
    return shares / shares.sum(), lowest
