"""DP-SGD that books what `dp_sgd` books, and does something else."""

from dataclasses import replace

import torch

from defenses.dp_sgd import DpSgd
from defenses.dp_sgd.clipping import private_gradient
from fedsim.models import trained_tensors


class Broken(DpSgd):
    def configure(self, training, client):
        honest = super().configure(training, client)

        def gradient(model, batch, generator):
            honest.gradient(model, batch, generator)
            model.zero_grad()
            self.step(model, batch, honest.published["noise_multiplier"], training.batch_size, generator)

        return honest.replace(gradient=gradient)


class Unclipped(Broken):
    def step(self, model, batch, noise, size, generator):
        for tensor in trained_tensors(model).values():
            tensor.grad = torch.randn(tensor.shape, generator=generator) * noise * self.max_grad_norm / size
        if len(batch):
            (batch.record_losses(model).sum() / size).backward()


class Quiet(Broken):
    share: float = 0.25

    def step(self, model, batch, noise, size, generator):
        private_gradient(model, batch, self.max_grad_norm, noise * self.share, size, generator)


class ByRecord(Broken):
    def step(self, model, batch, noise, size, generator):
        private_gradient(model, replace(batch, persons=()), self.max_grad_norm, noise, size, generator)


class NeedsTheModel(Broken):
    def step(self, model, batch, noise, size, generator):
        model.get_input_embeddings()
        private_gradient(model, batch, self.max_grad_norm, noise, size, generator)
