"""Dropout masks as unknowns that are learned with the text, as GRAB does (Feng et al., 2024)."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from fedsim import Model, family_of

_ATTENTION = "fedsim_masked"


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Eager attention that calls its dropout layer, where transformers' own only reads the rate off it."""
    scores = (query * scaling) @ key.mT
    weights = (scores if attention_mask is None else scores + attention_mask).softmax(-1)
    dropout = family_of(cast(Model, module).config).attention_dropout(module)
    return (dropout(weights) @ value).transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attention)
AttentionMaskInterface.register(_ATTENTION, eager_mask)


class DropoutMasks:
    """Makes each dropout layer of a model in eval mode multiply by its share of one flat tensor."""

    def __init__(self, model: Model, rate: float | None) -> None:
        self.model = model
        family = family_of(model.config)
        # DeBERTa and MPNet keep their own attention, which calls its dropout layer already.
        family.set_attention(model, _ATTENTION)
        layers = family.record_dropouts(model)
        self._rates: dict[torch.nn.Module, float] = {
            layer: layer.p if rate is None else rate for layer in layers
        }
        self._layers = [layer for layer in layers if self._rates[layer] > 0]
        self._layouts: dict[int, list[tuple[int, float]]] = {}

    def ceilings(self, width: int) -> torch.Tensor:
        """For each entry of a record's masks, the value that it has if it was kept."""
        pieces = [torch.full((size,), 1 / (1 - rate)) for size, rate in self.layout(width)]
        return torch.cat([torch.empty(0), *pieces]).to(self.model.device)

    @contextmanager
    def applied(self, masks: torch.Tensor, width: int) -> Iterator[None]:
        if not masks.shape[-1]:
            yield
            return
        shares = iter(masks.split([size for size, _ in self.layout(width)], -1))

        def multiply(layer: torch.nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
            share = next(shares)
            return (output.reshape(share.shape) * share).view(output.shape)

        with self._hooked(multiply):
            yield

    def layout(self, width: int) -> list[tuple[int, float]]:
        """The size and the rate of each dropout that one record meets, in order."""
        if width not in self._layouts:
            found: list[tuple[int, float]] = []
            with (
                torch.no_grad(),
                self._hooked(
                    lambda layer, _, output: found.append((math.prod(output.shape), self._rates[layer]))
                ),
            ):
                ones = torch.ones(1, width, dtype=torch.long, device=self.model.device)
                self.model(input_ids=ones, attention_mask=ones)
            self._layouts[width] = found
        return self._layouts[width]

    @contextmanager
    def _hooked(
        self, hook: Callable[[torch.nn.Module, object, torch.Tensor], torch.Tensor | None]
    ) -> Iterator[None]:
        handles = [layer.register_forward_hook(hook) for layer in self._layers]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
