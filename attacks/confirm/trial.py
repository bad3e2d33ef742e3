"""One round's evidence on the candidates and lineups."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from attacks.confirm import evidence
from attacks.confirm.gradients import batches
from attacks.confirm.labels import guessed, readings, with_any_labels
from attacks.confirm.masks import Masks
from attacks.confirm.matching import Matcher, Matches
from attacks.confirm.path import Path, Point
from attacks.confirm.vocabulary import Vocabulary
from attacks.confirm.whitening import layer_filters
from fedsim import AttackContext, Candidate, Observation

# Reference records that are scored beside the candidates, to show what no membership looks like.
_UNUSED = 64
_WHITENING_TOKENS = 7000
# Records that explain the update together. The cost is linear in the number of such groups.
_MOST_RIVALS = 320
# Weights of the embeddings' evidence beside the linear layers': rows, tokens, and both in a lineup.
_ROWS_WEIGHT, _TOKENS_WEIGHT, _LINEUP_WEIGHT = 0.7, 0.7, 1.5
_RULED_OUT = -5.0


class Findings(NamedTuple):
    scores: torch.Tensor
    loss_drop: torch.Tensor
    cosine: torch.Tensor
    # The scores of all lineups' records, one after the other.
    lineups: torch.Tensor
    cut_short: bool = False
    weaknesses: tuple[str, ...] = ()


def try_round(
    observation: Observation, context: AttackContext, progress: Callable[[float], None]
) -> Findings:
    """Draws from torch's global generator."""
    view, count = observation.view(), len(observation.candidates)
    path = Path(observation, view, context.device)
    reference = _shuffled(observation.reference)
    scored, spare = [*observation.candidates, *reference[:_UNUSED]], _first_tokens(reference[_UNUSED:])
    records = [*scored, *spare, *itertools.chain(*observation.lineups)]
    lineups_start, vocabulary = len(scored) + len(spare), None
    if view.family.word_table in view.update:
        vocabulary = Vocabulary(view, records[:lineups_start], observation.records, context.device)

    task = observation.objective
    as_given = Masks(observation, view, records[:lineups_start]).on if task.is_self_supervised else list
    unlabelled = [
        index for index, record in enumerate(records) if record.labels is None and not task.is_self_supervised
    ]
    guesses = [with_any_labels(records[index], observation) for index in unlabelled]
    _put(records, unlabelled, guessed(guesses, path, view.update))
    text = _first_tokens(_shuffled(records[: len(scored)]) + records[len(scored) : lineups_start])
    filters = layer_filters(path, view, as_given(text))
    whitened = {name: each.matrix for name, each in filters.items()} or view.update
    classes, runners_up = observation.classes, list(records)
    # Labels that are picked to match raise a score, so reference text gets them only if candidates do.
    picks = any(each.labels is None and each.label_names is None for each in observation.candidates)
    doubtful = [index for index in unlabelled if picks or records[index].label_names is not None]
    read = readings([records[index] for index in doubtful], path, whitened, task, classes)
    for index, (first, second) in zip(doubtful, read, strict=True):
        records[index], runners_up[index] = first, second
    scored, in_lineups = records[: len(scored)], records[lineups_start:]
    # A wrong label turns a record's gradient away, so a doubtful one is tried both ways.
    versions = [scored] if runners_up[:count] == scored[:count] else [scored, runners_up[: len(scored)]]

    matcher, at_points, lineups_at_points = Matcher(path, view, filters, vocabulary), [], []
    # The matcher has its own copies, and each is as large as the model.
    del filters, whitened
    groups = torch.randperm(len(scored)).tensor_split(math.ceil(len(scored) / _MOST_RIVALS))
    for done, point in enumerate(path.points):
        if done and context.out_of_time():
            break
        progress((done + 1) / (len(path.points) + 1))
        found = torch.zeros(len(Matches._fields), len(versions), len(scored))
        with path.at(point):
            for (number, version), group in itertools.product(enumerate(versions), groups):
                rivals = as_given([version[index] for index in group])
                matched = matcher.match(rivals, rivals=True, cosine=not done and not number)
                found[:, number, group] = torch.stack(matched)
            lineups_at_points.append(torch.stack(matcher.match(as_given(in_lineups), rivals=False)))
        at_points.append(found)
    matches, lineup_matches = (Matches(*torch.stack(each, 1)) for each in (at_points, lineups_at_points))
    loss_drop = _loss_drop(path, as_given(scored[:count]))
    sizes = list(map(len, observation.lineups))
    scores = _scores(matches, scored, torch.arange(len(scored)) >= count, vocabulary)[:count]
    only_biases = all(tensor.dim() < 2 for tensor in view.update.values())
    return Findings(
        loss_drop if only_biases else scores,
        loss_drop,
        matches.cosine[0, 0, :count],
        _lineup_scores(lineup_matches, in_lineups, sizes, vocabulary),
        cut_short=len(at_points) < len(path.points),
        weaknesses=("training of biases and norms alone",) if only_biases else (),
    )


def _scores(
    matches: Matches, records: Sequence[Candidate], unused: torch.Tensor, vocabulary: Vocabulary | None
) -> torch.Tensor:
    """`matches` have the axes (point, version, record). A record's versions differ in its labels."""
    everywhere = unused.repeat(matches.layers.shape[1])
    at_points = evidence.either_sign(matches.layers.flatten(1), everywhere)
    if vocabulary:
        at_points += _ROWS_WEIGHT * evidence.either_sign(matches.rows.flatten(1), everywhere)
    scores = evidence.standardised(
        evidence.over_points(at_points).view(-1, len(records)).logsumexp(0), unused
    )
    if not vocabulary:
        return scores
    tokens = torch.tensor([vocabulary.presence(each) for each in records])
    timing = torch.tensor([vocabulary.timing(each) for each in records])
    ruled_out = torch.tensor([vocabulary.rules_out(each) for each in records])
    return torch.where(ruled_out, _RULED_OUT + tokens, scores + _TOKENS_WEIGHT * (tokens + timing))


def _lineup_scores(
    matches: Matches, records: Sequence[Candidate], sizes: list[int], vocabulary: Vocabulary | None
) -> torch.Tensor:
    scores = evidence.where_it_was_seen(matches.layers + _LINEUP_WEIGHT * matches.rows, sizes)
    if vocabulary:
        scores += _LINEUP_WEIGHT * torch.tensor([vocabulary.timing(each) for each in records])
    return scores


@torch.no_grad()
def _loss_drop(path: Path, records: Sequence[Candidate]) -> torch.Tensor:
    drop = torch.zeros(len(records))
    for share, sign in ((0, 1), (1, -1)):
        with path.at(Point(share), exact=True) as model:
            for places, batch in batches(records, model):
                drop[places] += sign * batch.record_losses(model).clamp_min(1e-12).log().cpu()
    return drop


def _shuffled(records: Sequence[Candidate]) -> list[Candidate]:
    return [records[index] for index in torch.randperm(len(records)).tolist()]


def _first_tokens(records: list[Candidate]) -> list[Candidate]:
    starts = itertools.accumulate((len(each.ids) for each in records), initial=0)
    return [each for each, start in zip(records, starts, strict=False) if start < _WHITENING_TOKENS]


def _put(records: list[Candidate], places: list[int], new: list[Candidate]) -> None:
    for place, record in zip(places, new, strict=True):
        records[place] = record
