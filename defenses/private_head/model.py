"""The model: the encoder's first layers, frozen, and a linear head on their output."""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput

from defenses.private_head.tags import OUTSIDE, decode
from fedsim import Model, family_of, task_of

# The share of the layers that is kept. The last ones serve the task that the encoder was trained for.
_DEPTH = 2 / 3
# The tokens, counted from its own, that a token's tag is read from.
_WINDOW = (-2, -1, 0, 1, 2)
# The logits that a new head starts from: most tokens are in no entity, and most labels are absent.
_OUTSIDE_LOGIT, _LABEL_LOGIT = 3.0, -2.0
# Too small to matter. The defense `guard` takes a row of zeros for tampering.
_FIRST_WEIGHTS = 1e-6
# In the config of a model whose layers are cut already, as in a capture or a saved model.
IS_CUT = "cut_for_private_head"


class Head(nn.Module):
    """Reads the mean of a text's tokens, or for NER each token with its neighbours.

    The weight of `linear` has a block of columns for each of `offsets`.
    """

    def __init__(self, width: int, labels: list[str], per_token: bool, multilabel: bool) -> None:
        super().__init__()
        self.labels, self.per_token, self.multilabel = labels, per_token, multilabel
        self.offsets = _WINDOW if per_token else (0,)
        self.linear = nn.Linear(width * len(self.offsets), len(labels))
        nn.init.normal_(self.linear.weight, std=_FIRST_WEIGHTS)
        nn.init.constant_(self.linear.bias, _LABEL_LOGIT if multilabel else 0.0)
        if per_token and OUTSIDE in labels:
            nn.init.constant_(self.linear.bias[labels.index(OUTSIDE)], _OUTSIDE_LOGIT)

    def rows(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """What it reads of the encoder's output, with the axes (record, row, feature)."""
        if self.per_token:
            return states
        return F.layer_norm((states * mask[..., None]).sum(1, keepdim=True), states.shape[-1:])

    def forward(self, states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        rows = self.rows(states, mask)
        if not self.per_token:
            return self.linear(rows[:, 0])
        logits = self.linear(windows(rows, mask, self.offsets))
        # The values are the decoded ones, and the gradient is that of the logits.
        return decode(logits.detach(), mask, self.labels) + (logits - logits.detach())


def windows(rows: torch.Tensor, mask: torch.Tensor, offsets: tuple[int, ...]) -> torch.Tensor:
    """Each row beside its neighbours. Past an end of the record, the row at that end stands in."""
    places = torch.arange(rows.shape[1], device=rows.device)[:, None] + mask.new_tensor(offsets).long()
    first = mask.long().argmax(1)[:, None, None]
    places = places.clamp(first, first + mask.long().sum(1)[:, None, None] - 1)
    return rows[torch.arange(len(rows), device=rows.device)[:, None, None], places].flatten(2)


def add_head(model: Model, layers: int | None) -> None:
    task, config = task_of(model), model.config
    if task.is_self_supervised:
        raise ValueError(f"private_head learns from labels, and `task: {task.name}` has none.")
    if hasattr(model, "peft_config"):
        raise ValueError("private_head freezes the whole encoder. Drop the adapter beside it.")
    if not getattr(config, IS_CUT, False):
        _cut(model, layers or max(1, round(_DEPTH * config.num_hidden_layers)))
    model.requires_grad_(False)
    for name, part in list(model.named_children()):
        if part is not model.base_model:
            delattr(model, name)
    labels = [config.id2label[index] for index in range(config.num_labels)]
    model.classifier = Head(config.hidden_size, labels, task.per_token, task.learns_from == "labels")
    model.forward = MethodType(_forward, model)


def _cut(model: Model, layers: int) -> None:
    config, family = model.config, family_of(model.config)
    if layers > config.num_hidden_layers:
        raise ValueError(f"private_head is to keep {layers} layers, of only {config.num_hidden_layers}.")
    if not family.shares_layers:
        stack = family.module(model, family.layers)
        assert isinstance(stack, nn.ModuleList)
        del stack[layers:]
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    setattr(config, IS_CUT, True)


def _forward(
    model: Model,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    **inputs: object,
) -> SequenceClassifierOutput:
    states = model.base_model(input_ids=input_ids, attention_mask=attention_mask, **inputs)[0]
    mask = states.new_ones(states.shape[:2]) if attention_mask is None else attention_mask
    return SequenceClassifierOutput(logits=head_of(model)(states, mask))


def head_of(model: Model) -> Head:
    assert isinstance(model.classifier, Head)
    return model.classifier
