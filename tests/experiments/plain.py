"""A client's gradient, computed in this process with transformers alone."""

import torch
from torch.nn.utils.rnn import pad_sequence

from fedsim.store.folder import RunFolder
from fedsim.store.truth import read_truth


def true_batches(run_folder, observation):
    return read_truth(RunFolder(run_folder), [observation.client], observation.round).batches


def plain_gradient(run_folder, observation):
    (batch,), model = true_batches(run_folder, observation), observation.model()
    ids = pad_sequence([torch.tensor(record.ids) for record in batch], batch_first=True)
    labels = pad_sequence(
        [torch.tensor(record.labels) for record in batch], batch_first=True, padding_value=-100
    )
    model(input_ids=ids, attention_mask=ids != 0, labels=labels).loss.backward()
    return {name: tensor.grad for name, tensor in model.named_parameters() if tensor.requires_grad}


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double()
