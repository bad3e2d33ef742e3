"""The frozen encoder's output for a client's records, and the public whitening of it."""

import hashlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from defenses.private_head.model import Head, head_of
from defenses.private_head.tags import inner_tokens, on_every_piece
from fedsim import AgreedModel, Batch, Model, Tensors, family_of

_TOKENS_AT_ONCE, _ROWS_AT_ONCE, _PEOPLE_AT_ONCE = 1024, 4096, 32
# Each of them is used once as it is, and once with half its tokens drawn from the whole vocabulary.
_PUBLIC_RECORDS, _PUBLIC_LENGTH = 64, 40
# No run's built-in clients are made from it.
_PUBLIC_SEED = 0x5EED_7E47
# What a token weighs in the loss if it is not its word's first piece.
_LATER_PIECE_WEIGHT = 0.3


class Whitening(NamedTuple):
    """Gives the rows of public text a mean of 0 and a norm of about 1."""

    mean: torch.Tensor
    matrix: torch.Tensor


class Group(NamedTuple):
    """Some people's rows, padded, with the axes (person, row, ...). A person's records follow one another."""

    rows: torch.Tensor
    # A class or tag, or for multi-label a 0 or 1 for each label.
    targets: torch.Tensor
    # What each row weighs in the loss: 0 on padding and special tokens.
    weights: torch.Tensor


@dataclass(frozen=True)
class Features:
    whitening: Whitening
    # With whitened rows.
    groups: list[Group]
    # The place in `batch.rows_by_person()` of each person in the groups.
    order: list[int]


@torch.no_grad()
def features_of(model: Model, batch: Batch, agreed: AgreedModel, state: Tensors) -> Features:
    """The encoder runs only for what `state` lacks, and `state` keeps its output."""
    head = head_of(model)
    if "mean" not in state:
        state |= _public_whitening(model, head, agreed)._asdict()
    whitening = Whitening(state["mean"].to(model.device), state["matrix"].to(model.device))
    if not len(batch):
        return Features(whitening, [], [])
    digest = torch.tensor(list(hashlib.sha256(batch.ids.cpu().numpy().tobytes()).digest()))
    if "digest" not in state or not torch.equal(state["digest"], digest):
        rows = [((each - whitening.mean) @ whitening.matrix).half() for each in _encode(model, head, batch)]
        state |= {"digest": digest, "rows": torch.cat(rows)}
    return Features(whitening, *_grouped(state["rows"].to(model.device), batch, head))


def _encode(model: Model, head: Head, batch: Batch) -> list[torch.Tensor]:
    """Each record's rows."""
    lengths, found = batch.mask.sum(1).tolist(), {}
    for places in _by_length(lengths, _TOKENS_AT_ONCE, len(lengths)):
        part = batch[places]
        states = model.base_model(**part.inputs(model))[0]
        for place, rows in zip(places, head.rows(states, part.mask), strict=True):
            found[place] = rows[: lengths[place]]
    return [found[place] for place in range(len(batch))]


def _by_length(lengths: list[int], most_rows: int, most: int) -> Iterator[list[int]]:
    """Places of similar length, so that little is padding."""
    order = sorted(range(len(lengths)), key=lambda place: -lengths[place])
    while order:
        count = min(most, max(1, most_rows // lengths[order[0]]))
        yield order[:count]
        order = order[count:]


def _public_whitening(model: Model, head: Head, agreed: AgreedModel) -> Whitening:
    """From the synthetic corpus and random tokens. The means of whole texts are only centred and scaled."""
    length = min(_PUBLIC_LENGTH, family_of(model.config).longest_input(model))
    texts = [each.ids for each in agreed.public_records(None, _PUBLIC_RECORDS, length, _PUBLIC_SEED)]
    rng, vocabulary = random.Random(_PUBLIC_SEED), len(agreed.tokenizer())
    mixed = [
        [ids[0], *(rng.choice([token, rng.randrange(vocabulary)]) for token in ids[1:-1]), ids[-1]]
        for ids in texts
    ]
    batch = Batch.of([SimpleNamespace(ids=ids, labels=[0]) for ids in texts + mixed], model)
    rows = torch.cat(
        [each[1:-1] if head.per_token else each for each in _encode(model, head, batch)]
    ).double()
    mean, matrix = rows.mean(0), torch.eye(rows.shape[1]).to(rows)
    if head.per_token:
        # The symmetric root is the same on every machine, where eigenvectors are not.
        values, vectors = torch.linalg.eigh(torch.cov(rows.T))
        matrix = vectors * (values + values.mean()).rsqrt() @ vectors.T
    return Whitening(mean.float(), (matrix / ((rows - mean) @ matrix).norm(dim=1).mean()).float())


def _grouped(rows: torch.Tensor, batch: Batch, head: Head) -> tuple[list[Group], list[int]]:
    if head.per_token:
        counts, targets = batch.mask.sum(1).tolist(), on_every_piece(batch, head.labels)
        weights = torch.where(batch.labels == batch.IGNORED, _LATER_PIECE_WEIGHT, 1.0)
        weights *= inner_tokens(batch.mask) & (targets != batch.IGNORED)
        targets = targets.clamp_min(0)
    else:
        counts, weights = [1] * len(batch), torch.ones_like(batch.labels[:, :1], dtype=torch.float)
        targets = batch.labels[:, None] if head.multilabel else batch.labels
    # A record's end rows are repeated as far as a word's window can reach past them.
    margin = max(0, max(head.offsets) - 1)
    kept = [torch.arange(-margin, count + margin, device=rows.device).clamp(0, count - 1) for count in counts]
    people, groups, order = batch.rows_by_person(), [], []
    sizes = [sum(len(kept[place]) for place in person) for person in people]
    parts = (rows.split(counts), targets, weights)
    for members in _by_length(sizes, _ROWS_AT_ONCE, _PEOPLE_AT_ONCE):
        own_rows, own_targets, own_weights = (
            pad_sequence(
                [torch.cat([part[place][kept[place]] for place in people[each]]) for each in members],
                batch_first=True,
            )
            for part in parts
        )
        groups.append(Group(own_rows.float(), own_targets, own_weights))
        order += members
    return groups, order
