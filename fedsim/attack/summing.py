"""Adding each round to running sums. Noise averages out of a sum, and a record's trace does not."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fedsim.attack.unused_rows import unused_rows
from fedsim.base.tensors import Tensors
from fedsim.models.families import family_among
from fedsim.store import captures
from fedsim.store.captures import WEIGHTS_FOLDER, Capture, CaptureWriter
from fedsim.store.sums import (
    MASKED,
    MOST_STRETCHES,
    SUMS_FOLDER,
    Index,
    Mean,
    Stretch,
    Sums,
    index_files,
    mean_capture,
)

# So many entries of each tensor show how the server's step follows from the updates.
_SAMPLED_ENTRIES = 4096
# As a share of the step's energy. A server's Adam or momentum leaves several times as much unexplained.
_SLIGHT_ERROR = 0.05


class Received(NamedTuple):
    capture: Capture
    sent: Tensors
    reply: Tensors
    # What it weighs in the server's mean.
    examples: float
    # Whether it was kept as a whole capture too.
    is_captured: bool


def update_of(capture: Capture, sent: Tensors, reply: Tensors) -> Tensors:
    """The gradient or the weight difference, as new tensors."""
    if capture.training.upload == "gradients":
        return {name: tensor.to(torch.float32, copy=True) for name, tensor in reply.items()}
    update = {name: tensor.float() - sent[name].float() for name, tensor in reply.items()}
    # Decay shrinks the rows of unused tokens too. In a sum it can no longer be replayed, so it goes here.
    for name in filter(family_among(update).is_embedding_table, update):
        if capture.declared or capture.half_precision:
            update[name][unused_rows(sent[name], reply[name])] = 0
        elif capture.training.decay_rate:
            update[name][(update[name] * sent[name]).amax(1) <= 0] = 0
    return update


def read_mean(sums: Sums, mean: Mean) -> Tensors:
    stored = captures.read_reply(sums.folder / mean.file)
    if not mean.is_reply or mean.capture.training.upload == "gradients":
        return {name: tensor.float() for name, tensor in stored.items()}
    sent = captures.read_sound(sums.folder / WEIGHTS_FOLDER / mean.capture.weights)
    return update_of(mean.capture, sent, stored)


class SumWriter:
    """For each round: `add` before the server aggregates, then `finish`, and `prune` once it is final."""

    def __init__(self, writer: CaptureWriter) -> None:
        self._writer, self._sums = writer, Sums(writer.folder)
        self._pending: tuple[Index, Received, torch.Tensor] | None = None

    @property
    def last_weights_file(self) -> Path | None:
        """None until the model has changed."""
        stretches = self._sums.index.stretches
        return self._writer.folder / stretches[-1].end if stretches and stretches[-1].end else None

    def add(self, received: Sequence[Received]) -> None:
        index, first = self._sums.index, received[0]
        number, total = first.capture.round, sum(each.examples for each in received)
        earlier = list(index.stretches)
        sizes = [*(len(each.rounds) for each in earlier), 1]
        # Joining the shortest neighbours keeps the stretches alike, however long the training goes on.
        joined = min(range(len(earlier)), key=lambda at: sizes[at] + sizes[at + 1], default=0)
        if len(earlier) == MOST_STRETCHES and joined < len(earlier) - 1:
            earlier[joined : joined + 2] = [self._joined(*earlier[joined : joined + 2])]
        alone = Stretch(rounds=(number,), start=self._start(first), means={})
        is_first_captured = not index.first_captured and any(each.is_captured for each in received)
        grown = earlier.pop() if len(earlier) == MOST_STRETCHES else alone.model_copy(update={"rounds": ()})
        means, own_means, expected = dict(grown.means), {}, torch.zeros(())
        for place, each in enumerate(received):
            capture = each.capture.model_copy(update={"rounds": (number,)})
            key = capture.client if len(capture.contributors) == 1 else MASKED
            mean = Mean(
                capture=capture,
                file=f"{capture.stem}.safetensors" if each.is_captured else _file(number, number, place),
                is_reply=each.is_captured,
                weight=each.examples / total,
            )
            expected = expected + mean.weight * _sampled_update(each)
            if not each.is_captured and (key not in means or is_first_captured):
                is_gradient = capture.training.upload == "gradients"
                self._write(
                    mean.file, each.reply if is_gradient else update_of(capture, each.sent, each.reply)
                )
            if key in means:
                update = update_of(capture, each.sent, each.reply)
                means[key] = self._mean_of(means[key], mean, update, _file(grown.rounds[0], number, place))
            own_means[key] = mean
        alone = alone.model_copy(update={"means": own_means})
        grown = grown.model_copy(update={"rounds": (*grown.rounds, number), "means": own_means | means})
        senders = (name for each in received for name in each.capture.contributors)
        index = Index(
            run_id=self._writer.run_id,
            stretches=(*earlier, grown),
            first_captured=alone if is_first_captured else index.first_captured,
            sent=index.sent | {name: (*index.sent.get(name, ()), number) for name in senders},
        )
        self._pending = index, first._replace(reply={}), expected

    def finish(self, after: Tensors | None, noise: float = 0.0) -> None:
        """`after` are the new global weights, if they changed, and `noise` the deviation that the server
        added to them.
        """
        assert self._pending
        (index, received, expected), self._pending = self._pending, None
        number, last, first = received.capture.round, index.stretches[-1], index.first_captured
        if after is not None:
            end, sent = f"{SUMS_FOLDER}/after-r{number}.safetensors", received.sent
            self._writer.write(self._writer.folder / end, after)
            change = _sampled(after, sent) - _sampled(sent, sent)
            scale, is_linear = _proportion(change, expected, received.capture.training.upload, noise)
            step = {"end": end, "scale": scale, "is_linear": is_linear, "noise": noise}
            if first and first.rounds == (number,):
                first = first.model_copy(update=step)
            if len(last.rounds) > 1:
                step |= {"is_linear": is_linear and last.is_linear, "noise": math.hypot(noise, last.noise)}
            last = last.model_copy(update=step)
        index = index.model_copy(update={"stretches": (*index.stretches[:-1], last), "first_captured": first})
        index.save(self._writer.folder / SUMS_FOLDER / f"r{number}.json")
        self._sums.index = index

    def prune(self) -> None:
        """Until then, a run that is killed can go back to the sums of the round before."""
        folder, indexes = self._writer.folder, index_files(self._writer.folder)
        for number in sorted(indexes)[:-1]:
            indexes[number].unlink()
        for file in (folder / SUMS_FOLDER).glob("*.safetensors"):
            if f"{SUMS_FOLDER}/{file.name}" not in self._sums.index.files:
                file.unlink()

    def _start(self, first: Received) -> str:
        if stretches := self._sums.index.stretches:
            return stretches[-1].end or stretches[-1].start
        if first.is_captured:
            return f"{WEIGHTS_FOLDER}/{first.capture.weights}"
        self._writer.write(self._writer.folder / (start := f"{SUMS_FOLDER}/start.safetensors"), first.sent)
        return start

    def _joined(self, early: Stretch, late: Stretch) -> Stretch:
        means = early.means | late.means
        for place, key in enumerate(means):
            if key in early.means and key in late.means:
                file, update = (
                    _file(early.rounds[0], late.rounds[-1], place),
                    read_mean(self._sums, means[key]),
                )
                means[key] = self._mean_of(early.means[key], late.means[key], update, file)
        return Stretch(
            rounds=early.rounds + late.rounds,
            start=early.start,
            end=late.end or early.end,
            means=means,
            scale=late.scale,
            is_linear=early.is_linear and late.is_linear,
            noise=math.hypot(early.noise, late.noise),
        )

    def _mean_of(self, early: Mean, late: Mean, update: Tensors, file: str) -> Mean:
        """`update` is that of `late`, and is used up."""
        counts = len(early.capture.rounds), len(late.capture.rounds)
        shares = [count / sum(counts) for count in counts]
        for tensor in update.values():
            tensor.mul_(shares[1])
        for name, tensor in read_mean(self._sums, early).items():
            update[name] = (
                update[name].add_(tensor, alpha=shares[0]) if name in update else tensor * shares[0]
            )
        self._write(file, update)
        capture = mean_capture([early.capture, late.capture], shares)
        is_even = (
            early.is_even and late.is_even and math.isclose(early.weight / counts[0], late.weight / counts[1])
        )
        is_one_crowd = (
            early.is_one_crowd
            and late.is_one_crowd
            and set(early.capture.contributors) == set(late.capture.contributors)
        )
        return Mean(
            capture=capture,
            file=file,
            weight=early.weight + late.weight,
            is_even=is_even,
            is_one_crowd=is_one_crowd,
        )

    def _write(self, file: str, update: Tensors) -> None:
        self._writer.write_update(self._writer.folder / file, update)


def _file(first: int, last: int, place: int) -> str:
    return f"{SUMS_FOLDER}/mean-r{first}-r{last}-{place}.safetensors"


def _sampled(tensors: Tensors, like: Tensors) -> torch.Tensor:
    return torch.cat([tensors[name].flatten()[:_SAMPLED_ENTRIES].double() for name in sorted(like)])


def _sampled_update(received: Received) -> torch.Tensor:
    reply = _sampled(received.reply, received.sent)
    is_gradient = received.capture.training.upload == "gradients"
    return reply if is_gradient else reply - _sampled(received.sent, received.sent)


def _proportion(
    change: torch.Tensor, expected: torch.Tensor, upload: str, noise: float
) -> tuple[float, bool]:
    """The factor from the mean update to the server's step, and whether that is all that the server did."""
    energy, along = float(expected @ expected), float(change @ expected)
    if not energy or not change.any():
        return 1.0, False
    scale = along / energy if upload == "gradients" else 1.0
    explained = scale**2 * energy + noise**2 * len(change)
    error = float((change - scale * expected).square().sum()) - noise**2 * len(change)
    if error <= _SLIGHT_ERROR * explained + 4 * noise**2 * (2 * len(change)) ** 0.5:
        return scale, True
    return math.copysign(float(change.norm()) / energy**0.5, along), False
