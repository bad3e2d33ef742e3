"""Which words stand at each position: those whose embedding lies in the span of the first layer's inputs."""

import torch

from attacks.untangle.gradients import Gradients, row_space
from fedsim import NotApplicable

# Where the inputs span nearly every dimension, the weakest directions stand in for the null space.
_MIN_EMPTY = 16
# As a share of an embedding's length. The spans of later layers decide, so this is generous.
_TOLERANCE = 0.02
_WORDS_AT_ONCE = 8192


class Words:
    def __init__(self, gradients: Gradients) -> None:
        self._decoder = decoder = gradients.encoder
        if layers := list(filter(gradients.has, decoder.readers)):
            inside = gradients.inputs_of(layers, decoder.norm_bias.double()).directions
        elif (adapters := gradients.adapters(decoder.readers)) is not None:
            inside = row_space(adapters, 0).directions
        else:
            raise NotApplicable(
                "no gradient shows the first layer's inputs. LoRA's A has none until B has trained. Try"
                " confirm."
            )
        self.rank = len(inside)
        inside = torch.cat([inside[: decoder.width - _MIN_EMPTY], decoder.norm_bias.double()[None]])
        self._outside = torch.linalg.qr(inside.T, mode="complete").Q[:, len(inside) :].float()
        parts = [self._split(part) for part in decoder.words.split(_WORDS_AT_ONCE)]
        self._rows, self._energies = (torch.cat(each) for each in zip(*parts, strict=True))
        self._row_energies = self._rows.square().sum(1)

    def _split(self, embeddings: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = self._decoder.as_inputs(embeddings.float())
        return inputs @ self._outside, inputs.square().sum(1)

    def distances(self, positions: range, words: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """From the span, as shares of the inputs' lengths, with the axes (word, position)."""
        rows, energies = self._split(self._decoder.position_rows[positions.start : positions.stop])
        outside = self._row_energies[words, None] + 2 * self._rows[words] @ rows.T + rows.square().sum(1)
        return (outside.clamp_min(0) / (self._energies[words, None] + energies).clamp_min(1e-30)).sqrt()

    def at(self, position: int) -> torch.Tensor:
        """Those that lie in the span. It has room for no more words than its rank."""
        nearest = self.distances(range(position, position + 1))[:, 0].topk(self._most, largest=False)
        return nearest.indices[nearest.values < _TOLERANCE]

    def nearest(self, longest: int) -> torch.Tensor:
        """The likeliest words, where none lies quite in the span."""
        positions = range(longest if self._decoder.has_positions else 1)
        return self.distances(positions).amin(1).topk(self._most, largest=False).indices

    @property
    def _most(self) -> int:
        return min(self.rank, len(self._rows))
