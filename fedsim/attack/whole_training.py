"""What the server and a fellow client see of all the rounds together."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from fedsim.attack.observer import Change
from fedsim.attack.summing import read_mean
from fedsim.base.tensors import Tensors
from fedsim.models.families import family_among
from fedsim.store.attack_result import CLIENT, SERVER
from fedsim.store.captures import Capture
from fedsim.store.sums import MASKED, Mean, Stretch, Sums, mean_capture

# In gaps between floats. Each client's share of a mean of weights is rounded once or twice.
_ROUNDING = 4


def _checked(folder: Path, run_id: str | None) -> Sums:
    sums = Sums(folder)
    sums.check(run_id)
    return sums


def _change(sums: Sums, stretch: Stretch, capture: Capture, update: Callable[[], Tensors]) -> Change:
    def before() -> Tensors:
        weights = sums.weights(stretch.start)
        return {name: weights[name] for name in capture.tensors}

    def after() -> Tensors:
        if capture.training.upload == "gradients":
            return update()
        weights = before()
        return {name: weights.pop(name) + tensor for name, tensor in update().items()}

    return Change(capture.model_copy(update={"weights": Path(stretch.start).name}), before, after)


class ServerSums:
    """Each client's mean update over each stretch of rounds, or all clients' under secure aggregation."""

    name, label = SERVER, "all-rounds"

    def changes(self, folder: Path, run_id: str | None) -> list[Change]:
        sums = _checked(folder, run_id)
        means = [(stretch, *pair) for stretch in sums.index.stretches for pair in stretch.means.items()]
        masked = [mean for _, key, mean in means if key == MASKED]
        crowds = [mean.capture.contributors for mean in masked]
        # One name for the whole training, though a stretch may lack some of the clients.
        crowd = {"contributors": tuple(dict.fromkeys(name for names in crowds for name in names))}
        if len(set(map(frozenset, crowds))) > 1 or not all(mean.is_one_crowd for mean in masked):
            crowd["weaknesses"] = ("a sum over rounds that had different clients",)
        changes = []
        for stretch, key, mean in means:
            capture = mean.capture.model_copy(update={"update_shares": tuple(mean.capture.shares)})
            capture = capture.model_copy(update=crowd) if key == MASKED else capture
            changes.append(_change(sums, stretch, capture, functools.partial(read_mean, sums, mean)))
        # One round that was captured whole is tested as that capture.
        only_captured = {
            mean.capture.client
            for _, _, mean in means
            if mean.is_reply and all(len(sums.index.sent[name]) == 1 for name in mean.capture.contributors)
        }
        return [each for each in changes if each.capture.client not in only_captured]


class Fellow:
    """The change of the global model in the first captured round, less the observer's own share.

    Each client faces the heaviest of the others, which can take out most.
    """

    name, label = CLIENT, "client"

    def changes(self, folder: Path, run_id: str | None) -> list[Change]:
        sums = _checked(folder, run_id)
        stretch = sums.index.first_captured
        if not stretch:
            return []
        captured = [
            name for mean in stretch.means.values() if mean.is_reply for name in mean.capture.contributors
        ]
        return [
            change for name in captured if (change := _as_a_fellow_sees(sums, stretch, name, summed=False))
        ]


class FellowSums:
    """The same over each stretch of rounds."""

    name, label = CLIENT, "client-all-rounds"

    def changes(self, folder: Path, run_id: str | None) -> list[Change]:
        sums = _checked(folder, run_id)
        pairs = ((stretch, name) for stretch in sums.index.stretches for name in sums.index.sent)
        return [change for pair in pairs if (change := _as_a_fellow_sees(sums, *pair, summed=True))]


def _as_a_fellow_sees(sums: Sums, stretch: Stretch, client: str, summed: bool) -> Change | None:
    """As the mean update of all but the fellow. None if there is no fellow, or nothing of the client's."""
    rounds = tuple(number for number in stretch.rounds if number in sums.index.sent[client])
    if not rounds or not stretch.end or len(sums.index.sent) < 2:
        return None
    others, weaknesses = dict(stretch.means), []
    fellows = {key: mean for key, mean in others.items() if key not in (client, MASKED)}
    own = None
    if MASKED in others:
        weaknesses.append("its own share, which secure aggregation hides from this audit")
    elif not stretch.is_linear:
        weaknesses.append("a server optimizer that it does not undo")
    elif fellows:
        own = others.pop(max(fellows, key=lambda key: fellows[key].weight))
        if not own.is_even:
            weaknesses.append("its own share, which changed from round to round")
    weight = sum(mean.weight for mean in others.values())
    parts = list(others.values())
    capture = mean_capture([each.capture for each in parts], [each.weight / weight for each in parts])
    factor = stretch.scale * weight
    capture = capture.model_copy(
        update={
            "contributors": (client,),
            "round": rounds[-1],
            "rounds": rounds if summed else (),
            "rounding": (capture.rounding**2 + (stretch.noise / factor) ** 2) ** 0.5,
            "weaknesses": (*capture.weaknesses, *weaknesses),
            "without_decay": True,
        }
    )
    change = _change(sums, stretch, capture, functools.partial(_less_own_share, sums, stretch, own, factor))
    return replace(change, client_defenses=others[client].capture.defenses) if client in others else change


def _less_own_share(sums: Sums, stretch: Stretch, own: Mean | None, factor: float) -> Tensors:
    assert stretch.end
    start, end = sums.weights(stretch.start), sums.weights(stretch.end)
    change = {name: tensor - start[name] for name, tensor in end.items()}
    for name, tensor in read_mean(sums, own).items() if own else ():
        assert own
        change[name].sub_(tensor, alpha=stretch.scale * own.weight)
    for name in filter(family_among(change).is_embedding_table, change):
        # A row that no other client used only shrinks, or is rounded.
        largest = torch.maximum(start[name].abs(), end[name].abs()).amax(1)
        rounding = _ROUNDING * len(stretch.rounds) * torch.finfo(torch.float32).eps * largest
        change[name][(change[name] * start[name].sign()).amax(1) <= rounding] = 0
    return {name: tensor.div_(factor) for name, tensor in change.items()}
