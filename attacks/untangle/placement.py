"""Stage 2: which tokens stand at each position, in whichever record."""

from dataclasses import dataclass

import torch

from attacks._engine.occurrences import link_strengths
from attacks.untangle.adapters import adapter_gradient, split_rows
from attacks.untangle.encoder import Encoder
from attacks.untangle.gradients import ROUNDING, Gradients
from attacks.untangle.vocabulary import Vocabulary

_DEVIATIONS = 4.0
# Beyond this tolerance, as a share of a row's length, orthogonality would too often hold by chance.
_LOOSEST = 1e-6
_MOST_TOKENS_TO_LINK = 1500
# A link's strength at even odds, times the root of the model's width, and how fast its odds rise.
_EVEN_ODDS, _STEEPNESS = 3.0, 3.0
_EXACT_RIDGE, _BLURRED_RIDGE = 1e-12, 0.002
_REPEAT, _REPEAT_IF_SETTLED = 0.4, 0.02


@dataclass(frozen=True)
class Placement:
    """Tables have the axes (token, position)."""

    tokens: torch.Tensor
    # How likely the token is to stand there.
    probs: torch.Tensor
    # Where orthogonality shows that it does.
    exact: torch.Tensor
    # The tokens that stand nowhere else.
    settled: torch.Tensor
    # How often it stands there in records that are certain.
    taken: torch.Tensor

    def counts(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`taken`, with these slots added."""
        return self.taken.index_add(1, positions, (self.tokens[:, None] == tokens).float())

    @property
    def longest(self) -> int:
        return self.probs.shape[1]

    def repeats(self) -> torch.Tensor:
        """For each token, the chance that it stands at a position where nothing else shows it."""
        rate = (self.probs.sum(1) + 1) / self.longest * torch.where(self.settled, _REPEAT_IF_SETTLED, _REPEAT)
        return rate.clamp_max(0.5)


def place(gradients: Gradients, encoder: Encoder, vocabulary: Vocabulary) -> Placement:
    """Each occurrence adds one vector to its token's row and to its position's row, in every view."""
    tokens, first = vocabulary.tokens, encoder.first_position
    words, position_rows = encoder.words[tokens].double(), encoder.position_rows[: vocabulary.longest]
    family = gradients.view.family
    word_table, position_table = gradients.table(family.word_table), gradients.table(family.position_table)
    views, noises = [], (0.0, 0.0)
    if word_table and position_table:
        rows = [word_table[0][tokens.cpu()], position_table[0][first : first + len(position_rows)]]
        views, noises = [torch.cat(rows).to(words)], (word_table[1], position_table[1])
        views = views if vocabulary.projector is None else [views[0] @ vocabulary.projector.to(words)]
    has_tables = bool(views)
    views += attention_views(gradients, encoder, torch.cat([words, position_rows]), exact_only=has_tables)
    exact = torch.zeros(len(tokens), len(position_rows), dtype=torch.bool, device=encoder.device)
    if not views:
        return Placement(tokens, exact.float(), exact, exact[:, 0], exact.float())
    both = torch.cat(views, 1).split([len(words), len(position_rows)])
    by_token, by_position = map(_Rows, both, noises, (words, position_rows))
    while has_tables and by_token.place_singletons(by_position, exact) + by_position.place_singletons(
        by_token, exact.T
    ):
        pass
    open_tokens, open_positions = by_token.is_open() | ~exact.any(1), by_position.is_open()
    probs = exact.float()
    linked = open_tokens.nonzero()[:_MOST_TOKENS_TO_LINK, 0]
    if len(linked) and open_positions.any():
        links = link_strengths(by_token.left[linked], by_position.left[open_positions], len(views))
        odds = (links.nan_to_num(0).clamp(0, 1) * views[0].shape[1] ** 0.5 / _EVEN_ODDS) ** _STEEPNESS
        probs[linked[:, None], open_positions.nonzero()[:, 0]] += (odds / (1 + odds)).float()
    return Placement(tokens, probs.clamp_max(1), exact, ~open_tokens, torch.zeros_like(probs))


def attention_views(
    gradients: Gradients, encoder: Encoder, embeddings: torch.Tensor, exact_only: bool
) -> list[torch.Tensor]:
    """The first layer's query, key and value gradients, split into one row for each of `embeddings`.

    That layer's input is a word plus a position, scaled. Dropout, noise and further steps blur the split.
    """
    layers = list(filter(gradients.has, encoder.readers))
    if not layers and not exact_only and (adapters := adapter_gradient(gradients, encoder)) is not None:
        return [split_rows(adapters, encoder, embeddings)]
    unchanged = not gradients.view.dropout and gradients.view.training.steps == 1
    exact = unchanged and len(embeddings) < embeddings.shape[1] - 1
    if not layers or (exact_only and not (exact and gradients.is_clean(layers[0]))):
        return []
    basis = encoder.as_inputs(embeddings)
    gram = basis @ basis.T
    gram.diagonal().add_((_EXACT_RIDGE if exact else _BLURRED_RIDGE) * gram.diagonal().median())
    inverse = torch.linalg.solve(gram, basis)
    return [inverse @ gradients.centred(layer, encoder.norm_bias.double()).T for layer in layers]


class _Rows:
    """The rows of tokens or of positions, less the occurrences placed exactly. The first view decides."""

    def __init__(self, rows: torch.Tensor, noise: float, embeddings: torch.Tensor) -> None:
        self.embeddings, self.left = embeddings, rows
        self.first = rows[:, : embeddings.shape[1]]
        # Of each row's error along a unit vector. The client's rounding errors do not average out.
        self.variance = noise**2 + (ROUNDING * self.first.norm(dim=1)) ** 2 / 2

    def is_open(self) -> torch.Tensor:
        return self.first.square().sum(1) > 2 * self.first.shape[1] * self.variance

    def place_singletons(self, other: "_Rows", exact: torch.Tensor) -> int:
        """Place the rows that hold one occurrence, take them out of both tables, and count them.

        The gradient at a LayerNorm's input is orthogonal to that input: here, the word plus the position.
        """
        lengths = self.first.norm(dim=1)
        products = (self.first * self.embeddings).sum(1, keepdim=True) + self.first @ other.embeddings.T
        input_lengths = torch.cdist(self.embeddings, -other.embeddings)
        tolerance = _DEVIATIONS * self.variance.sqrt()
        # The row must also show in its partner, unless it is too faint to.
        shares = self.first @ other.first.T / lengths[:, None] ** 2
        doubt = other.first.norm(dim=1) / lengths[:, None] * 8 / self.first.shape[1] ** 0.5
        matches = (products.abs() < tolerance[:, None] * input_lengths) & (shares > 0.6 - doubt)
        matches &= other.is_open() & ~exact
        lone = (matches.sum(1) == 1) & (tolerance < _LOOSEST * lengths) & self.is_open()
        rows, partners = (matches & lone[:, None]).nonzero().T
        exact[rows, partners] = True
        other.left.index_add_(0, partners, -self.left[rows])
        other.variance.index_add_(0, partners, self.variance[rows])
        self.left[rows] = 0
        return len(rows)
