"""One client's training in one round."""

from collections.abc import Iterable, Sequence

import torch

from fedsim.base.seeds import derive_seed, seeded, torch_generator
from fedsim.base.tensors import Tensors
from fedsim.config.schema import OptimizerName
from fedsim.models import Model, trained_tensors
from fedsim.training.batches import Batch
from fedsim.training.onednn import fast_linear_layers
from fedsim.training.settings import ADAMW_WEIGHT_DECAY, Training


def make_optimizer(name: OptimizerName, tensors: Iterable[torch.Tensor], lr: float) -> torch.optim.Optimizer:
    if name == "sgd":
        return torch.optim.SGD(tensors, lr=lr)
    listed = list(tensors)
    # On a CPU, the plain step passes over each tensor many times, and takes seven times as long.
    fused = all(tensor.is_cpu and tensor.is_contiguous() for tensor in listed) or None
    if name == "adam":
        optimizer = torch.optim.Adam(listed, lr=lr, fused=fused)
    else:
        optimizer = torch.optim.AdamW(listed, lr=lr, weight_decay=ADAMW_WEIGHT_DECAY, fused=fused)
    optimizer.register_step_pre_hook(_align_gradients)
    return optimizer


def _align_gradients(optimizer: torch.optim.Optimizer, *call: object) -> None:
    """The fused step pairs entries by their place in memory, whatever a gradient's strides are."""
    for tensor in optimizer.param_groups[0]["params"]:
        if tensor.grad is not None:
            tensor.grad = tensor.grad.contiguous()


def train_locally(model: Model, batches: Sequence[Batch], training: Training, seed: int) -> Tensors:
    """What the client uploads: the mean of its steps' gradients, or its weights after them.

    Weights are returned as views of the model's own tensors.
    """
    sent = trained_tensors(model)
    generator = torch_generator(derive_seed(seed, "gradient"), model.device)
    sums: Tensors = {}
    with training.applied_to(model), seeded(derive_seed(seed, "dropout")):
        trained = trained_tensors(model)
        optimizer = make_optimizer(training.optimizer, trained.values(), training.lr)
        # FedProx pulls towards the weights that were sent, which the first step starts at.
        proximal = training.proximal_mu and len(batches) > 1
        start = {name: tensor.detach().clone() for name, tensor in trained.items()} if proximal else {}
        for step, batch in enumerate(batches, 1):
            if training.gradient:
                training.gradient(model, batch, generator)
            elif len(batch):
                with fast_linear_layers(model):
                    batch.loss(model).backward()
            for name, tensor in trained.items():
                if tensor.grad is None:
                    continue
                if start:
                    tensor.grad.add_(tensor.detach() - start[name], alpha=training.proximal_mu)
                if training.upload == "gradients":
                    sums[name] = sums[name].add_(tensor.grad) if name in sums else tensor.grad
            if training.upload == "weights" or step < len(batches):
                optimizer.step()
            model.zero_grad()
    if training.upload == "weights":
        return {name: tensor.detach() for name, tensor in sent.items()}
    return {
        name: sums[name].div_(len(batches)) if name in sums else torch.zeros_like(tensor)
        for name, tensor in sent.items()
    }
