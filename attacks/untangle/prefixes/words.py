"""Which words stand at each position: those whose embedding lies in the span of the first layer's inputs."""

import torch

from attacks.untangle.gradients import Gradients, row_space
from attacks.untangle.prefixes.pursuit import CLEARLY_TRUE, Pursuit
from fedsim import AttackContext, NotApplicable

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
        # Whether there may be more words than it has directions.
        self.is_full = not layers or self.rank > decoder.width - _MIN_EMPTY
        inside = torch.cat([inside[: decoder.width - _MIN_EMPTY], decoder.norm_bias.double()[None]])
        self._outside = torch.linalg.qr(inside.T, mode="complete").Q[:, len(inside) :].float()
        parts = [self._split(part) for part in decoder.words.split(_WORDS_AT_ONCE)]
        self._rows, self._energies = (torch.cat(each) for each in zip(*parts, strict=True))
        self._row_energies = self._rows.square().sum(1)

    def _split(self, embeddings: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        inputs = self._decoder.as_inputs(embeddings.float())
        return inputs @ self._outside, inputs.square().sum(1)

    def distances(self, positions: range) -> torch.Tensor:
        """From the span, as shares of the inputs' lengths, with the axes (word, position)."""
        rows, energies = self._split(self._decoder.position_rows[positions.start : positions.stop])
        outside = self._row_energies[:, None] + 2 * self._rows @ rows.T + rows.square().sum(1)
        return (outside.clamp_min(0) / (self._energies[:, None] + energies).clamp_min(1e-30)).sqrt()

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


def pursue_words(gradients: Gradients, longest: int, context: AttackContext) -> torch.Tensor:
    """Those that explain the first layer's gradient, together with the positions and the norm's bias."""
    decoder, found = gradients.encoder, torch.empty(0, dtype=torch.long, device=gradients.encoder.device)
    words = decoder.as_inputs(decoder.words.float())
    others = torch.cat([decoder.as_inputs(decoder.position_rows[:longest].float()), decoder.norm_bias[None]])
    candidates = torch.cat([words, others[others.any(1)]])
    layers = list(filter(gradients.has, decoder.readers)) or decoder.readers
    pursuit = Pursuit(gradients, [layers], [words])
    while not context.out_of_time():
        ranking = pursuit.rank([candidates])
        if not (picks := pursuit.pick([candidates], ranking[~torch.isin(ranking, found)])):
            break
        found = torch.cat([found, found.new_tensor(picks)])
    if pursuit.is_explained:
        found = found[pursuit.strengths() > CLEARLY_TRUE]
    return found[found < len(words)]
