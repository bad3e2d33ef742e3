"""The clients and captures of a run folder, and the choices among them that the schedule makes."""

import functools
from collections import defaultdict
from collections.abc import Collection

from fedsim.attack.loading import PlannedAttack
from fedsim.attack.observation import CaptureFolder, Observation, Wanted
from fedsim.scoring.results import given_names
from fedsim.store.attendance import rounds_sent
from fedsim.store.folder import RunFolder
from fedsim.store.truth import read_truth

# The most by which an update that untangle has read exceeded its reach is a third.
_FAR_BEYOND_REACH = 2
# From this many weights in its layers, as in BERT-base, a test of membership takes minutes for each client.
_SLOW_MODEL = 50e6


class Captured:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._tokens: dict[tuple[str, int], int] = {}

    @functools.cached_property
    def observations(self) -> list[Observation]:
        return CaptureFolder(self._folder.captures).observations()

    @functools.cached_property
    def rounds(self) -> dict[str, list[int]]:
        """Each client's captured rounds."""
        rounds = defaultdict(list)
        for observation in self.observations:
            for name in observation.contributors:
                rounds[name].append(observation.round)
        return dict(rounds)

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """From each client's name in the folder's files to the one that results show."""
        stored = [*self.rounds, *(rounds_sent(self._folder) or ())]
        return {name: name for name in stored} | given_names(self._folder, stored)

    @property
    def clients(self) -> set[str]:
        return set(self.names.values())

    @functools.cached_property
    def with_truth(self) -> set[str]:
        return {
            shown
            for name, shown in self.names.items()
            if self._folder.holdings(name).exists()
            or any(self._folder.truth(name, each).exists() for each in self.rounds.get(name, ()))
        }

    def among(self, clients: Collection[str]) -> Wanted:
        return lambda each: any(self.names[name] in clients for name in each.contributors)

    def all_among(self, clients: Collection[str]) -> Wanted:
        return lambda each: all(self.names[name] in clients for name in each.contributors)

    def is_sampled(self, observation: Observation) -> bool:
        """The first round may be special, as LoRA's is, and by the last the model has learned."""
        rounds = (self.rounds[name] for name in observation.contributors)
        return any(observation.round in (*each[:2], each[-1]) for each in rounds)

    def is_first(self, observation: Observation) -> bool:
        return any(observation.round == self.rounds[name][0] for name in observation.contributors)

    def is_probe(self, observation: Observation) -> bool:
        """The second capture, if there is one, since the first may be special."""
        return any(observation.round == self.rounds[name][:2][-1] for name in observation.contributors)

    def is_beyond(self, planned: PlannedAttack, observation: Observation) -> bool:
        reach = planned.attack.reach(observation)
        return bool(reach and self._tokens_in(observation) > _FAR_BEYOND_REACH * reach.tokens)

    def _tokens_in(self, observation: Observation) -> int:
        """Without the truth, only the number of records is known, and each has some tokens."""
        if (key := (observation.client, observation.round)) not in self._tokens:
            truth = read_truth(self._folder, observation.contributors, observation.round)
            lengths = [len(each.as_trained.ids) for each in truth.records] if truth else []
            self._tokens[key] = sum(lengths) if truth else 4 * observation.records
        return self._tokens[key]

    @functools.cached_property
    def is_slow_model(self) -> bool:
        config = self.observations[0].model_config
        return bool(12 * config.num_hidden_layers * config.hidden_size**2 > _SLOW_MODEL)
