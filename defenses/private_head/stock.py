"""A classifier of whole texts as a stock transformers model, which reads the first token alone.

One more layer carries the mean there: it attends to all tokens alike, and their mean drowns the residual.
The stock head's activation is then passed at so small a size that it is linear.
"""

import copy

import torch
from torch import nn

from defenses.private_head.model import IS_CUT, head_of
from fedsim import Model, family_of

_LARGE = 1e3
# The most that a logit may differ on a trial text, beside a like share of its size.
_TOLERANCE = 0.02


@torch.no_grad()
def as_stock(model: Model) -> Model | None:
    """None for NER, whose window and decoding no stock class has, and for families whose layers differ."""
    head, config, family = head_of(model), copy.deepcopy(model.config), family_of(model.config)
    count, width, stock_head = len(head.labels), config.hidden_size, family.sequence_head
    has_room = stock_head.hidden and not stock_head.norm and 2 * count <= width
    if head.per_token or family.shares_layers or not has_room:
        return None
    layer = family.layer(config.num_hidden_layers)
    config.num_hidden_layers += 1
    delattr(config, IS_CUT)
    stock: Model = type(model)(config).eval()
    stock.load_state_dict(model.state_dict(), strict=False)

    def put(path: str, weight: torch.Tensor | float, bias: torch.Tensor | float = 0.0) -> None:
        part = stock.get_submodule(path)
        assert isinstance(part, nn.Linear | nn.LayerNorm)
        part.weight[:], part.bias[:] = weight, bias

    for path in (layer.query, layer.key, layer.expand, layer.contract):
        put(path, 0.0)
    put(layer.value, _LARGE * torch.eye(width))
    put(layer.attention_output, torch.eye(width))
    put(layer.attention_norm, 1.0)
    put(layer.output_norm, 1.0)
    # A logit passes with both signs. The difference is itself under ReLU and GELU, and twice under tanh.
    both = torch.eye(width, count) - torch.eye(width, count).roll(count, 0)
    put(stock_head.hidden, both @ head.linear.weight / _LARGE, both @ head.linear.bias / _LARGE)
    put(stock_head.output, both.T * _LARGE / (2 if stock_head.activation == "tanh" else 1))

    trial = torch.arange(16).mul(7919).remainder(config.vocab_size).view(2, -1)
    found, wanted = (each(trial, attention_mask=torch.ones_like(trial)).logits for each in (stock, model))
    return stock if torch.allclose(found, wanted, rtol=_TOLERANCE, atol=_TOLERANCE) else None
