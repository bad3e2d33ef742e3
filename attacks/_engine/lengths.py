"""Inferring the records' lengths, special tokens included, from the update."""

import numpy as np

from attacks._engine.occurrences import fit_links
from attacks._engine.spectra import gram_eigh
from attacks._engine.tokens import LAPLACE_KURTOSIS, table_gradient, used_rows
from fedsim import View

SHORTEST = 3
# The singular values of a rank-deficient gradient fall by about 1,000 at its rank. Noise narrows that.
_CLEAR_GAP = 4.0
_MOST_TOKENS_TO_LINK = 1500
_NORMAL_KURTOSIS = 3.0


def infer_lengths(
    view: View, records: int, first_position: int, separator: int, adaptive: bool
) -> list[int] | None:
    """Longest first, or None where the update does not show them."""
    total = token_count(view)
    if total is not None and not SHORTEST * records <= total <= view.training.max_length * records:
        total = None
    longest = longest_record(view, first_position, adaptive)
    if longest is None:
        return (
            None if total is None else [(total + records - 1 - index) // records for index in range(records)]
        )
    if records == 1:
        return [longest]
    shares = _ending_shares(view, first_position, longest, separator, adaptive)
    return [longest, *_likeliest_ends(shares, records - 1, None if total is None else total - longest)]


def longest_record(view: View, first_position: int, adaptive: bool) -> int | None:
    """The last position whose embedding has a gradient."""
    if not (sent := table_gradient(view, view.family.position_table)):
        return None
    name, gradient, limit = sent[0], sent[1][first_position:], view.training.max_length
    beyond = gradient[limit:][gradient[limit:] != 0]
    # No record reaches the rows past max_length, so they show the noise as it arrived.
    measured = float(beyond.square().mean().sqrt()) if len(beyond) else 0.0
    noise = measured if len(gradient) > limit else view.noise.get(name, 0.0)
    kurtosis = float((beyond / measured).pow(4).mean()) if measured else LAPLACE_KURTOSIS
    rows = used_rows(gradient[:limit], adaptive, noise, max(kurtosis, _NORMAL_KURTOSIS)).indices
    return max(SHORTEST, int(rows.max()) + 1) if len(rows) else None


def token_count(view: View) -> int | None:
    """The rank of a feed-forward gradient, which is the number of tokens while that is below its width."""
    name = f"{view.family.layer(0).contract}.weight"
    if view.family.shares_layers or name not in view.update or name in view.known or view.imitate:
        return None
    gradient = view.update[name].double()
    # LayerNorm takes two dimensions away, and that gap says nothing about tokens.
    values = gram_eigh(gradient.T).values.flip(0)[:-2].sqrt()
    floor = max(view.noise.get(name, 0.0) * gradient.shape[1] ** 0.5, 1e-7 * float(values[0]), 1e-30)
    values = values.clamp_min(floor)
    gaps = (values[:-1] / values[1:])[SHORTEST - 1 :]
    clear = (gaps > _CLEAR_GAP).nonzero()
    return int(clear[-1]) + SHORTEST if len(clear) else None


def _ending_shares(
    view: View, first_position: int, longest: int, separator: int, adaptive: bool
) -> np.ndarray:
    """For each length, evidence that a record other than the longest ends there."""
    words, positions = (
        view.update.get(view.family.word_table),
        view.update.get(view.family.position_table or ""),
    )
    # With no evidence, lengths near three quarters of the longest are the best bet.
    prior = 1e-4 * (1 + np.exp(-(((np.arange(1, longest + 1) / longest - 0.75) / 0.25) ** 2)))
    if words is None or positions is None:
        return prior
    tokens = used_rows(words, adaptive).indices.tolist()
    if separator not in tokens or len(tokens) > _MOST_TOKENS_TO_LINK:
        return prior
    links = fit_links(words[tokens], positions[first_position : first_position + longest])
    shares = links.strengths[tokens.index(separator)].numpy() + prior
    shares[-1] /= 2
    return shares


def _likeliest_ends(shares: np.ndarray, count: int, total: int | None) -> list[int]:
    """`count` lengths, summing to `total` if they can. A length that is taken again counts for less."""
    lengths = range(SHORTEST, len(shares) + 1)
    ceiling = count * len(shares)
    best = np.full((count + 1, ceiling + 1), -np.inf)
    best[0, 0] = 0
    choices = []
    for length in lengths:
        gains = np.cumsum(np.log(shares[length - 1] / np.arange(1, count + 1)))
        updated, choice = best.copy(), np.zeros(best.shape, dtype=np.int16)
        for times in range(1, min(count, 8) + 1 if len(lengths) * 8 >= count else count + 1):
            option = best[:-times, : -times * length] + gains[times - 1]
            better = option > updated[times:, times * length :]
            updated[times:, times * length :][better] = option[better]
            choice[times:, times * length :][better] = times
        best = updated
        choices.append(choice)
    if total is None or not 0 <= total <= ceiling or np.isinf(best[count, total]):
        total = int(best[count].argmax())
    ends: list[int] = []
    for length, choice in zip(reversed(lengths), reversed(choices), strict=True):
        times = int(choice[count - len(ends), total - sum(ends)])
        ends += [length] * times
    return ends
