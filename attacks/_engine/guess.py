"""What gradient matching optimises, and the fixed frame around it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fedsim import Model, Tokenizer


class Guess(NamedTuple):
    """A stack of guesses at a batch. Every field starts with the axes (guess, record)."""

    # A word vector for every position. Those outside the text are ignored.
    embeddings: torch.Tensor
    # Logits for each record or token, over the classes and a last one that stands for "not labelled".
    labels: torch.Tensor
    # The logarithm of each record's weight in the loss.
    scales: torch.Tensor
    # All dropout masks, flattened. It has no entries where dropout is not learned.
    masks: torch.Tensor

    @property
    def size(self) -> int:
        return len(self.embeddings)

    def rows(self, index: slice | torch.Tensor) -> "Guess":
        return Guess(*(field[index] for field in self))

    def of_records(self, records: list[int]) -> "Guess":
        return Guess(*(field[:, records] for field in self))

    def repeated(self, count: int) -> "Guess":
        """`count` views of a single guess."""
        return Guess(*(field.expand(count, *field.shape[1:]) for field in self))

    @classmethod
    def stack(cls, guesses: Sequence["Guess"]) -> "Guess":
        return cls(*(torch.cat(fields) for fields in zip(*guesses, strict=True)))


@dataclass(frozen=True)
class Frame:
    """What is held fixed in a batch: [CLS], [SEP] and the padding. Axes are (record, position)."""

    lengths: tuple[int, ...]
    attention: torch.Tensor
    is_text: torch.Tensor
    embeddings: torch.Tensor
    # 1 where the records' weights in the loss are to be learned, else 0.
    free_scales: torch.Tensor

    @classmethod
    def of(
        cls, lengths: Sequence[int], width: int, model: Model, tokenizer: Tokenizer, free_scales: bool = False
    ) -> "Frame":
        ends = torch.tensor(lengths, device=model.device)[:, None]
        position = torch.arange(width, device=model.device)
        attention = position < ends
        ids = torch.where(position == 0, tokenizer.cls_token_id, tokenizer.sep_token_id)
        ids = torch.where(attention, ids, tokenizer.pad_token_id)
        embeddings = model.get_input_embeddings().weight.detach()[ids]
        free = embeddings.new_full((len(lengths),), float(free_scales))
        return cls(tuple(lengths), attention, (position > 0) & (position < ends - 1), embeddings, free)

    def of_records(self, records: list[int]) -> "Frame":
        tensors = self.attention, self.is_text, self.embeddings, self.free_scales
        return Frame(tuple(self.lengths[each] for each in records), *(each[records] for each in tensors))


def fill(frames: Sequence[Frame], guess: Guess) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's inputs for a stack, with one frame a guess: embeddings and the attention mask."""
    is_text = torch.stack([frame.is_text for frame in frames])[..., None]
    embeddings = torch.where(is_text, guess.embeddings, torch.stack([frame.embeddings for frame in frames]))
    return embeddings.flatten(0, 1), torch.cat([frame.attention for frame in frames])


def label_weights(guess: Guess) -> torch.Tensor:
    return guess.labels.softmax(-1)[..., :-1]


def training_loss(
    frames: Sequence[Frame], guess: Guess, logits: torch.Tensor, labelled: torch.Tensor | None = None
) -> torch.Tensor:
    """The loss that the client would have computed, for each guess.

    For some records of a batch, `labelled` is how many labels the whole batch has.
    """
    targets = label_weights(guess)
    losses = -(targets * F.log_softmax(logits.view_as(targets), -1)).sum((2, 3))
    weights = (guess.scales * torch.stack([frame.free_scales for frame in frames])).exp()
    return (losses * weights).sum(1) / (targets.sum((1, 2, 3)) if labelled is None else labelled).clamp_min(
        1e-6
    )
