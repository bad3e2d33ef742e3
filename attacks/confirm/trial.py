"""One update's evidence on the candidates and lineups, where noise does not drown it."""

import functools
import math
from collections.abc import Sequence

import torch

from attacks.confirm import evidence
from attacks.confirm.evidence import Findings
from attacks.confirm.matching import Matcher, Matches
from attacks.confirm.path import Point
from attacks.confirm.roster import Roster
from attacks.confirm.session import Session
from attacks.confirm.updates import Update, likeness
from attacks.confirm.vocabulary import Vocabulary
from attacks.confirm.whitening import layer_filters
from fedsim import Candidate, Tensors

# Records that explain the update together. The cost is linear in the number of such groups.
_MOST_RIVALS = 512
# Weights of the embeddings' evidence beside the linear layers': rows, tokens, and both in a lineup.
_ROWS_WEIGHT, _TOKENS_WEIGHT, _LINEUP_WEIGHT = 0.7, 0.7, 1.5
_RULED_OUT = -5.0
# From this cosine between gradients at both ends of the path, a second point adds nothing.
_ALIKE = 0.95


def try_update(update: Update, session: Session) -> Findings:
    with session.seeded(update.observation, "records"):
        trial = _Trial(update, session)
    passes: list[Tensors] = []
    for done, point in enumerate(trial.points):
        if done and not session.goes_on():
            break
        session.progress(update.observation, (done + 1) / (len(trial.points) + 1))
        compute = functools.partial(trial.match, point, with_baselines=not done)
        passes.append(session.kept(update.observation, f"point-{done}", compute))
    return trial.findings(passes)


class _Trial:
    def __init__(self, update: Update, session: Session) -> None:
        observation, view, device = update.observation, update.view, session.device
        self._update, self._session = update, session
        self._path = update.path(device)
        self._roster = roster = Roster(update, self._path)
        self._vocabulary = None
        if update.trains(view.family.word_table):
            records = None if observation.observer == "released" else observation.records
            self._vocabulary = Vocabulary(view, roster.all_text, records, device)
        self.points = update.points
        if (
            len({each.share for each in self.points}) > 1
            and likeness(self._path, roster.as_given(roster.sample)) > _ALIKE
        ):
            self.points = [self.points[0], *(each for each in self.points if each.dropout)]
        self._ruled_out = torch.tensor(
            [bool(self._vocabulary and self._vocabulary.rules_out(each)) for each in roster.scored]
        )

    @functools.cached_property
    def _matcher(self) -> Matcher:
        update, roster = self._update, self._roster
        with self._session.seeded(update.observation, "filters"):
            filters = layer_filters(self._path, update.view, self.points, roster.as_given(roster.sample))
        whitened = {name: update.view.family.as_linear(name, each.matrix) for name, each in filters.items()}
        roster.read_labels(whitened or update.view.update)
        return Matcher(self._path, update.view, filters, self._vocabulary)

    def match(self, point: Point, with_baselines: bool) -> Tensors:
        matcher, roster = self._matcher, self._roster
        cosine, needed = with_baselines and self._update.is_first, torch.ones_like(roster.unused)
        if not cosine and evidence.shows_the_null(roster.unused):
            # A record that the embeddings rule out needs no gradient.
            needed = roster.unused | ~self._ruled_out
        places = needed.nonzero()[:, 0]
        groups = places[torch.randperm(len(places))].tensor_split(math.ceil(len(places) / _MOST_RIVALS))
        versions = roster.versions
        # Of two classes, one's gradient is the other's reversed.
        mirrored = len(versions) > 1 and self._has_two_classes
        found = torch.zeros(len(Matches._fields), len(versions), len(needed))
        with self._path.at(point):
            for number, version in enumerate(versions[:1] if mirrored else versions):
                for group in groups:
                    rivals = roster.as_given([version[index] for index in group])
                    matched = matcher.match(rivals, rivals=True, cosine=cosine and not number)
                    found[:, number, group] = torch.stack(matched)
            lineups = torch.stack(matcher.match(roster.as_given(roster.in_lineups), rivals=False))
        if mirrored:
            signs = [1 if first == second else -1 for first, second in zip(*versions, strict=True)]
            found[:, 1] = found[:, 0] * torch.tensor(signs)
        return {"scored": found, "lineups": lineups} | (
            {"loss": roster.loss_drop()} if with_baselines else {}
        )

    @property
    def _has_two_classes(self) -> bool:
        observation = self._update.observation
        return observation.objective.learns_from == "label" and len(observation.classes) == 2

    def findings(self, passes: Sequence[Tensors]) -> Findings:
        roster, update = self._roster, self._update
        matches, lineup_matches = (
            Matches(*torch.stack([each[name] for each in passes], 1)) for name in ("scored", "lineups")
        )
        sizes = list(map(len, update.observation.lineups))
        earliest = min(range(len(passes)), key=lambda place: self.points[place].share)
        is_one_round = update.is_last and len(update.observation.rounds) <= 1
        return Findings(
            _scores(matches, roster.scored, roster.unused, self._vocabulary)[: roster.count],
            passes[0]["loss"],
            matches.cosine[0, 0, : roster.count],
            _lineup_scores(lineup_matches, roster.in_lineups, sizes, self._vocabulary),
            None if is_one_round else matches.layers[earliest, 0, : roster.count],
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
