"""Products of a gradient's Jacobian with probes, for models too large to hold the Jacobian.

The unknowns x are the word vectors of a batch's text. Mixed derivatives commute, so the change of the
gradient along a probe u is the gradient of u . dL/dx: one more backward pass.
"""

from collections.abc import Iterable, Iterator

import torch

from fedsim.base.tensors import Tensors
from fedsim.models import Model, trained_tensors
from fedsim.training.batches import Batch


def text_mask(batch: Batch) -> torch.Tensor:
    """Leaves out the padding and the tokens that open and close a record, which are known."""
    positions = torch.arange(batch.ids.shape[1], device=batch.ids.device)
    return (positions > 0) & (positions < batch.mask.sum(1, keepdim=True) - 1)


def draw_probe(model: Model, batch: Batch, generator: torch.Generator) -> torch.Tensor:
    table = model.get_input_embeddings().weight
    drawn = torch.randn(*batch.ids.shape, table.shape[1], generator=generator, device=generator.device)
    return drawn.to(table) * text_mask(batch)[..., None]


class Linearised:
    """A `gradient`, and its change `along` a probe of the word vectors from `draw_probe`.

    Args:
        model, batch: Whose gradient it is.
    """

    @torch.enable_grad()
    def __init__(self, model: Model, batch: Batch) -> None:
        self._model, self._batch = model, batch
        self._tensors, words = trained_tensors(model), model.get_input_embeddings()
        shift = words.weight.new_zeros(*batch.ids.shape, words.weight.shape[1]).requires_grad_()
        with words.register_forward_hook(lambda layer, inputs, output: output + shift):
            loss = batch.loss(model)
        self._input_grad, *self._graphs = torch.autograd.grad(
            loss, [shift, *self._tensors.values()], create_graph=True, materialize_grads=True
        )
        self.gradient = {
            name: graph.detach() for name, graph in zip(self._tensors, self._graphs, strict=True)
        }

    def draw_probe(self, generator: torch.Generator) -> torch.Tensor:
        return draw_probe(self._model, self._batch, generator)

    @torch.enable_grad()
    def along(self, probe: torch.Tensor, drift: Tensors | None = None) -> Tensors:
        # `drift` is how the weights move with the same probe, after earlier local steps.
        inner = (self._input_grad * probe).sum()
        for name, graph in zip(self._tensors, self._graphs, strict=True):
            inner = inner + (graph * drift[name]).sum() if drift else inner
        moved = torch.autograd.grad(
            inner, list(self._tensors.values()), retain_graph=True, materialize_grads=True
        )
        return dict(zip(self._tensors, moved, strict=True))

    def sensitivities(self, probes: Iterable[torch.Tensor]) -> Tensors:
        """Each entry's mean squared change.

        Over Gaussian probes, that is its squared derivative with respect to the word vectors.
        """
        sums, count = {name: torch.zeros_like(tensor) for name, tensor in self.gradient.items()}, 0
        for probe in probes:
            count += 1
            for name, moved in self.along(probe).items():
                sums[name].addcmul_(moved, moved)
        return {name: total.div_(count) for name, total in sums.items()}


def in_parts(batch: Batch, records: int) -> Iterator[Batch]:
    return (batch[start : start + records] for start in range(0, len(batch), records))
