"""One client's training in one round."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext

import torch

from fedsim.base.seeds import derive_seed, seeded, torch_generator
from fedsim.base.tensors import Tensors
from fedsim.config.schema import OptimizerName
from fedsim.data.encoding import IGNORED
from fedsim.models import Model, trained_tensors
from fedsim.models.building import task_of
from fedsim.training.batches import Batch
from fedsim.training.onednn import fast_linear_layers
from fedsim.training.settings import Training


def make_optimizer(name: OptimizerName, tensors: Iterable[torch.Tensor], lr: float) -> torch.optim.Optimizer:
    """With torch's defaults."""
    named = {str(place): tensor for place, tensor in enumerate(tensors)}
    return _optimizer(Training(optimizer=name), named, lr)


def _optimizer(training: Training, tensors: Tensors, lr: float) -> torch.optim.Optimizer:
    by_decay = defaultdict(list)
    for name, tensor in tensors.items():
        by_decay[training.decay_rate if training.decays(name) else 0.0].append(tensor)
    groups = [{"params": listed, "weight_decay": decay} for decay, listed in by_decay.items()]
    if training.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=lr)
    # On a CPU, the plain step passes over each tensor many times, and takes seven times as long.
    fused = all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors.values()) or None
    kind = torch.optim.Adam if training.optimizer == "adam" else torch.optim.AdamW
    optimizer = kind(
        groups, lr, (training.adam_beta1, training.adam_beta2), training.adam_epsilon, fused=fused
    )
    optimizer.register_step_pre_hook(_align_gradients)
    return optimizer


def _align_gradients(optimizer: torch.optim.Optimizer, *call: object) -> None:
    """The fused step pairs entries by their place in memory, whatever a gradient's strides are."""
    for tensor in (each for group in optimizer.param_groups for each in group["params"]):
        if tensor.grad is not None:
            tensor.grad = tensor.grad.contiguous()


def micro_batches(batch: Batch, training: Training, is_causal: bool = False) -> list[tuple[Batch, float]]:
    """A step's backward passes, each with the factor on its mean loss.

    `Trainer` adds up the means of an encoder's passes. An uploaded gradient is their mean. A language
    model's loss is the mean over all tokens of the step.
    """
    size = training.micro_batch_size or len(batch)
    if size >= len(batch):
        return [(batch, 1.0)] if len(batch) else []
    starts = range(0, len(batch), size)
    if is_causal:
        parts, total = (batch[start : start + size] for start in starts), (batch.labels != IGNORED).sum()
        return [(part, float((part.labels != IGNORED).sum() / total.clamp_min(1))) for part in parts]
    factor = 1.0 if training.upload == "weights" else 1 / len(starts)
    return [(batch[start : start + size], factor) for start in starts]


def _backward(model: Model, batch: Batch, training: Training) -> None:
    for part, factor in micro_batches(batch, training, task_of(model).is_causal):
        with nullcontext() if training.bf16 else fast_linear_layers(model):
            with torch.autocast(model.device.type, torch.bfloat16) if training.bf16 else nullcontext():
                loss = part.loss(model)
            (loss * factor).backward()


def train_locally(model: Model, batches: Sequence[Batch], training: Training, seed: int) -> Tensors:
    """What the client uploads: the mean of its steps' gradients, or its weights after them.

    Weights are returned as views of the model's own tensors.
    """
    sent = trained_tensors(model)
    generator = torch_generator(derive_seed(seed, "gradient"), model.device)
    sums: Tensors = {}
    with training.applied_to(model), seeded(derive_seed(seed, "dropout")):
        trained = trained_tensors(model)
        optimizer = _optimizer(training, trained, training.lr)
        rates = training.replace(steps=max(1, len(batches))).rates()
        # FedProx pulls towards the weights that were sent, which the first step starts at.
        proximal = training.proximal_mu and len(batches) > 1
        start = {name: tensor.detach().clone() for name, tensor in trained.items()} if proximal else {}
        for step, batch in enumerate(batches, 1):
            if training.gradient:
                training.gradient(model, batch, generator)
            else:
                _backward(model, batch, training)
            gradients = {name: tensor.grad for name, tensor in trained.items() if tensor.grad is not None}
            for name, gradient in gradients.items() if start else ():
                gradient.add_(trained[name].detach() - start[name], alpha=training.proximal_mu)
            if training.max_grad_norm:
                torch.nn.utils.clip_grad_norm_(trained.values(), training.max_grad_norm)
            for name, gradient in gradients.items() if training.upload == "gradients" else ():
                sums[name] = sums[name].add_(gradient) if name in sums else gradient
            if training.upload == "weights" or step < len(batches):
                for group in optimizer.param_groups:
                    group["lr"] = rates[step - 1]
                optimizer.step()
            model.zero_grad()
    if training.upload == "weights":
        return {name: tensor.detach() for name, tensor in sent.items()}
    return {
        name: sums[name].div_(len(batches)) if name in sums else torch.zeros_like(tensor)
        for name, tensor in sent.items()
    }
