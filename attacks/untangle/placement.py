"""Placement: which tokens stand at each position, in whichever record.

The gradient at a LayerNorm's input is orthogonal to that input, which places a token that occurs at one
position exactly. For the others, a token's row and a position's row correlate where they share an occurrence,
and a sparse Bayesian fit gives each pair a probability. On BERT-base, about four fifths of the slots that
this gives are right at batch 16, and two thirds at batch 32.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from attacks._engine.occurrences import Links, fit_links
from attacks.untangle.adam import steps_of
from attacks.untangle.adapters import split_rows
from attacks.untangle.encoder import Encoder
from attacks.untangle.faint import by_orthogonality, by_steps
from attacks.untangle.gradients import ROUNDING, Gradients
from attacks.untangle.input_fit import links_from_inputs
from attacks.untangle.masks import Occurrences, unmasked
from attacks.untangle.vocabulary import Vocabulary

# Caps a placement's probability, so that its odds stay finite.
MAX_PROBABILITY = 0.995
_DEVIATIONS = 4.0
# Beyond this tolerance, as a share of a row's length, orthogonality would too often hold by chance.
_MAX_TOLERANCE = 1e-6
_MAX_TOKENS_TO_LINK = 1500
# A logistic curve turns a link's log strength, scaled by the root of the width, into a probability.
_EVEN_ODDS, _STEEPNESS = 3.0, 3.0
# The expected coefficient of a token's row in its position's row, where both are signs.
_SHOWN_IN_SIGNS = 0.5
# How much more frequent a token of several steps is than one of a single step.
_SEVERAL_STEPS_FREQUENCY = 9.0
_RIDGE, _EQUALITY_TOLERANCE = 1e-12, 1e-5
# Two rows with a smaller share of their entries left have too few in common to correlate.
_MIN_KEPT = 0.25
# Expected occurrences beyond `probs`: a base rate, and two terms that scale with a token's frequency,
# one constant and one proportional to the link's strength.
_BASE_RATE, _UNLINKED_RATE, _RATE_PER_STRENGTH = 0.04, 0.25, 0.25


@dataclass(frozen=True)
class Placement:
    """Tables have the axes (token, position)."""

    tokens: torch.Tensor
    # Each token's word. They differ only in the second text of a pair.
    words: torch.Tensor
    # How likely the token is to stand there.
    probs: torch.Tensor
    # Where orthogonality shows that it does.
    exact: torch.Tensor
    # Where it also shows that the word is in the second segment.
    is_second: torch.Tensor
    # How many occurrences to expect there beyond that. The rows of frequent tokens hide most of theirs.
    rates: torch.Tensor
    # The share of its row that comes from there.
    shares: torch.Tensor
    # How often it stands there in certified records.
    taken: torch.Tensor
    # For each token, the local step that alone held it, or -1.
    steps: torch.Tensor
    # The occurrences whose dropout masks were found.
    unmasked: Occurrences | None

    def counts(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """`taken`, with these slots added."""
        return self.taken.index_add(1, positions, (self.tokens[:, None] == tokens).float())

    def is_missing(self, counts: torch.Tensor) -> torch.Tensor:
        """The tokens whose word occurs nowhere in `counts`."""
        return ~torch.isin(self.words, self.words[counts.any(1)])

    def is_likeliest_form(self) -> torch.Tensor:
        """One token for each word."""
        mass = self.probs.sum(1) + self.rates.sum(1)
        order = mass.argsort(descending=True, stable=True).argsort()
        first = order.new_full((int(self.words.max()) + 1,), len(order))
        return order == first.scatter_reduce(0, self.words, order, "amin")[self.words]

    def rows_of(self, tokens: torch.Tensor) -> torch.Tensor:
        return (tokens[:, None] == self.tokens).int().argmax(1)

    def different_steps(self, rows: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        """The pairs of tokens that belong to different local steps, and so to different records."""
        steps, other_steps = self.steps[rows, None], self.steps[others]
        return (steps != other_steps) & (steps >= 0) & (other_steps >= 0)

    @property
    def longest(self) -> int:
        return self.probs.shape[1]


def place(gradients: Gradients, encoder: Encoder, vocabulary: Vocabulary) -> Placement:
    """Each occurrence adds one vector to its token's row and to its position's row, in every gradient."""
    words, position_rows = (
        encoder.words[vocabulary.tokens].double(),
        encoder.position_rows[: vocabulary.longest],
    )
    sizes, tables = [len(words), len(position_rows)], embedding_rows(gradients, vocabulary)
    segments = encoder.segment_rows.double()
    exact, is_second = torch.zeros(2, *sizes, dtype=torch.bool, device=encoder.device)
    if tables and gradients.view.family.position_table in gradients.view.known:
        by_token, by_position = tables.rows.split(sizes)
        exact = _equal_rows(by_token, by_position)
        tables = tables if by_position.count_nonzero() > _MIN_KEPT * by_position.numel() else None
    row_sets = attention_rows(gradients, encoder, torch.cat([words, position_rows]), bool(tables))
    row_sets = [tables.rows, *row_sets] if tables else row_sets
    open_tokens, open_positions, links = exact.new_ones(sizes[0]), exact.new_ones(sizes[1]), None
    known = None
    if row_sets:
        both, noises = torch.cat(row_sets, 1), tables.noises if tables else (0.0, 0.0)
        tokens, positions = map(
            _Rows, both.clone().split(sizes), noises, (words, position_rows), [segments] * 2
        )
        while tables and (
            tokens.place_singletons(positions, exact, is_second)
            + positions.place_singletons(tokens, exact.T, is_second.T)
        ):
            pass
        open_tokens, open_positions = tokens.is_open() | ~exact.any(1), positions.is_open()
        open_tokens &= open_tokens.cumsum(0) <= _MAX_TOKENS_TO_LINK
        if open_tokens.any() and open_positions.any():
            links = fit_links(
                tokens.remaining[open_tokens] * (_SHOWN_IN_SIGNS if gradients.view.imitate else 1),
                positions.remaining[open_positions],
                len(row_sets),
                both,
            )
    elif any(gradients.has(layer) and gradients.stacked([layer]).any() for layer in encoder.readers):
        forms = [vocabulary.tokens + segment * len(encoder.words) for segment in range(len(segments))]
        if known := unmasked(gradients, torch.cat(forms), vocabulary.longest):
            is_second[known.rows % len(words), known.positions] = known.rows >= len(words)
            known = known._replace(rows=known.rows % len(words))
            exact[known.rows, known.positions] = True
        links = links_from_inputs(gradients, words, vocabulary.longest, known.inputs if known else words[:0])
    probs, rates = exact.float(), torch.full_like(exact, _BASE_RATE / sizes[1], dtype=torch.float32)
    steps = steps_of(gradients.view, vocabulary.tokens)
    shares = probs / probs.sum(1, keepdim=True).clamp_min(1)
    if links:
        cells = open_tokens.nonzero(), open_positions.nonzero()[:, 0]
        strengths = links.strengths.float() * words.shape[1] ** 0.5
        odds = (strengths / _EVEN_ODDS) ** _STEEPNESS
        linked = odds / (1 + odds)
        found = torch.zeros_like(linked)
        if row_sets and steps.max() > 0:
            found = by_steps(links, linked, steps[open_tokens])
        elif tables and gradients.view.training.steps > 1 and not gradients.view.imitate:
            found = by_orthogonality(links, linked, tokens.cosines(positions).amin(0)[cells])
        links = links._replace(variances=links.variances + found * links.variances.sum(1, keepdim=True))
        linked = linked.maximum(found)
        probs[cells] += linked
        shares[open_tokens] = 0
        shares[cells] = F.normalize(links.variances * linked, p=1, eps=1e-30).float()
        frequencies = _occurrences(links, linked).float()[:, None] / sizes[1]
        if steps.max() > 0:
            # Adam gives every row about the same energy.
            frequencies *= (
                torch.where(steps[open_tokens, None] < 0, _SEVERAL_STEPS_FREQUENCY, 1)
                / _SEVERAL_STEPS_FREQUENCY**0.5
            )
        rates[cells] += frequencies * (
            _UNLINKED_RATE + _RATE_PER_STRENGTH * strengths.clamp_max(2 * _EVEN_ODDS)
        )
    return Placement(
        vocabulary.tokens,
        vocabulary.tokens,
        probs.clamp_max(1),
        exact,
        is_second,
        rates,
        shares,
        torch.zeros_like(probs),
        steps,
        known,
    )


class EmbeddingRows(NamedTuple):
    """The embedding gradients' rows, those of the tokens and then those of the positions."""

    rows: torch.Tensor
    noises: tuple[float, float]


def embedding_rows(gradients: Gradients, vocabulary: Vocabulary) -> EmbeddingRows | None:
    family, encoder = gradients.view.family, gradients.encoder
    words, positions = gradients.table(family.word_table), gradients.table(family.position_table)
    if not words or not positions:
        return None
    used = words[0][vocabulary.tokens.cpu()], positions[0][encoder.first_position :][: vocabulary.longest]
    rows = torch.cat(used).to(encoder.position_rows)
    rows = rows if vocabulary.projector is None else rows @ vocabulary.projector.to(rows)
    return EmbeddingRows(rows, (words[1], positions[1]))


def _equal_rows(by_token: torch.Tensor, by_position: torch.Tensor) -> torch.Tensor:
    """A token that has a position to itself shares every entry that pruning left in both their rows."""
    agreeing = [((by_token - row).abs() < _EQUALITY_TOLERANCE * row.abs()).sum(1) for row in by_position]
    shared = (by_token != 0).double() @ (by_position != 0).double().T
    equal = (torch.stack(agreeing, 1) == shared) & (shared > 0)
    # Quantised entries also agree by chance.
    return equal & (equal.sum() <= len(by_position))


def _occurrences(links: Links, probs: torch.Tensor) -> torch.Tensor:
    """Estimates each token's count from its row's energy, its spread over positions and its links."""
    energy = links.variances.sum(1) + 1e-30
    spread = energy.square() / (links.variances.square().sum(1) + 1e-60)
    return (energy / energy.median() * spread * (probs.sum(1) + 0.5)).sqrt().clamp_max(2 * probs.shape[1])


def attention_rows(
    gradients: Gradients, encoder: Encoder, embeddings: torch.Tensor, has_tables: bool
) -> list[torch.Tensor]:
    """The first layer's query, key and value gradients, split into one row for each of `embeddings`.

    That layer's input is a word plus a position, scaled. The split is exact only without dropout or noise.
    """
    layers = list(filter(gradients.has, encoder.readers))
    if not layers and not has_tables and (adapters := gradients.adapters(encoder.readers)) is not None:
        return [split_rows(adapters, encoder, embeddings)]
    unchanged = not gradients.view.dropout and gradients.view.training.steps == 1
    if not (
        layers and unchanged and len(embeddings) < embeddings.shape[1] - 1 and gradients.is_clean(layers[0])
    ):
        return []
    basis = encoder.as_inputs(torch.cat([embeddings, encoder.segment_rows[1:]]))
    gram = basis @ basis.T
    gram.diagonal().add_(_RIDGE * gram.diagonal().median())
    inverse = torch.linalg.solve(gram, basis)[: len(embeddings)]
    return [inverse @ gradients.centred(layer, encoder.norm_bias.double()).T for layer in layers]


class _Rows:
    """The rows of tokens or of positions, less the occurrences placed exactly.

    `first` is the embedding gradient's part of each row, on which orthogonality is tested.
    """

    def __init__(
        self, rows: torch.Tensor, noise: float, embeddings: torch.Tensor, segments: torch.Tensor
    ) -> None:
        self.embeddings, self.segments, self.remaining = embeddings, segments, rows
        self.first = rows[:, : embeddings.shape[1]]
        # Of each row's error along a unit vector. The client's rounding errors do not average out.
        self.variance = noise**2 + (ROUNDING * self.first.norm(dim=1)) ** 2 / 2

    def is_open(self) -> torch.Tensor:
        return self.first.square().sum(1) > 2 * self.first.shape[1] * self.variance

    def cosines(self, other: "_Rows") -> torch.Tensor:
        """By segment and without sign: of each row with the sum of its embedding and each of the other's."""
        own = self.embeddings + self.segments[:, None]
        products = (self.first * own).sum(2, keepdim=True) + self.first @ other.embeddings.T
        lengths = self.first.norm(dim=1, keepdim=True) * torch.cdist(own, -other.embeddings[None])
        return products.abs() / lengths.clamp_min(1e-300)

    def place_singletons(self, other: "_Rows", exact: torch.Tensor, is_second: torch.Tensor) -> int:
        """Place the rows that hold one occurrence, take them out of both tables, and count them.

        Such a row is orthogonal to its word plus its position.
        """
        lengths = self.first.norm(dim=1)
        tolerance = _DEVIATIONS * self.variance.sqrt()
        # The row must also be a term of its partner's row, within the error of that regression.
        shares = self.first @ other.first.T / lengths[:, None] ** 2
        error = other.first.norm(dim=1) / lengths[:, None] * 8 / self.first.shape[1] ** 0.5
        cosines, segments = self.cosines(other).min(0)
        matches = (cosines < (tolerance / lengths)[:, None]) & (shares > 0.6 - error)
        matches &= other.is_open() & ~exact
        lone = (matches.sum(1) == 1) & (tolerance < _MAX_TOLERANCE * lengths) & self.is_open()
        rows, partners = (matches & lone[:, None]).nonzero().T
        exact[rows, partners], is_second[rows, partners] = True, segments[rows, partners] > 0
        other.remaining.index_add_(0, partners, -self.remaining[rows])
        other.variance.index_add_(0, partners, self.variance[rows])
        self.remaining[rows] = 0
        return len(rows)
