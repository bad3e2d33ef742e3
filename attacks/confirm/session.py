"""One call's passes over the records: their seeds, their progress, and their results kept against a kill."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from fedsim import AttackContext, Observation, Tensors, derive_seed, read_tensors, seeded, write_tensors


class Session:
    def __init__(self, observations: Sequence[Observation], context: AttackContext) -> None:
        self.device, self.cut_short = context.device, False
        self._context, self._has_a_pass = context, False
        self._places = {each.round: place for place, each in enumerate(observations)}
        first = observations[0]
        # A file of candidates may change under its name.
        digest = hashlib.sha256(repr((first.candidates, first.reference, first.lineups)).encode())
        self._folder = context.checkpoints and context.checkpoints / digest.hexdigest()[:16]

    def goes_on(self) -> bool:
        """Whether there is time for more. There always is for the first pass."""
        self.cut_short |= self._has_a_pass and self._context.out_of_time()
        return not self.cut_short

    def seeded(self, observation: Observation, purpose: str) -> AbstractContextManager[None]:
        return seeded(derive_seed(self._context.seed, "confirm", observation.round, purpose))

    def kept(self, observation: Observation, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """What `compute` gives, or gave before a kill. It has its own draws from torch's global generator."""
        file = self._folder and self._folder / f"r{observation.round}-{name}.safetensors"
        if file and file.exists():
            found = read_tensors(file)
        else:
            with self.seeded(observation, name):
                found = compute()
            if file:
                write_tensors(file, found)
        self._has_a_pass = True
        return found

    def progress(self, observation: Observation, share: float) -> None:
        self._context.progress(self._places[observation.round] + share, len(self._places))

    def close(self) -> None:
        """What was cut short stays, so that a call with more time carries on."""
        self._context.progress(1, 1)
        if self._context.checkpoints and not self.cut_short:
            shutil.rmtree(self._context.checkpoints, ignore_errors=True)
