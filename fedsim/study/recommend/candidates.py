"""The settings to try on a user's job: its own, and a few whose budget follows from the risk limit."""

import math

from pydantic import Field

from fedsim.base.options import Options
from fedsim.base.plugins import short_name
from fedsim.config.loading import read_settings
from fedsim.config.schema import DEFAULT_ATTACK_FOR, Config, PluginEntry, ServerSettings
from fedsim.defense.base import Defense, Masking
from fedsim.defense.loading import load_defense
from fedsim.planning.origin import config_as_data
from fedsim.scoring.ceiling import largest_epsilon
from fedsim.study.grid import Cell
from fedsim.study.loading import studies_folder
from fedsim.study.schema import Overrides

_STEPS_PER_EPOCH, _LARGEST_BATCH = 6, 1024
# These keys go back to their defaults, since each candidate trains in its own way.
_OF_THE_JOBS_OWN_TRAINING: Overrides = {
    "training": {},
    "capture": {},
    "evaluate_every": None,
    "server.lr": None,
    "server.optimizer": ServerSettings().optimizer,
}
# A proof needs no control and no search for text. The test of membership is what could refute it.
_AUDIT_OF_A_PROOF: list[tuple[str, object]] = [
    ("attacks", [DEFAULT_ATTACK_FOR["membership"]]),
    ("control", False),
]


class Candidate(Options):
    defenses: tuple[PluginEntry, ...]
    config: Overrides = Field(default_factory=dict)
    # Passes over the largest client, in large batches of one a round. None: the defense sets the rounds.
    epochs: int | None = None

    def cell(self, job: Config, people: int, risk_limit: float) -> Cell:
        """`people` is the number that the largest client trains on."""
        *first, last = self.defenses
        epsilon = largest_epsilon(risk_limit)
        private = PluginEntry(name=last.name, **last.options, target_epsilon=epsilon)
        masking = [entry for entry in job.defenses if isinstance(load_defense(entry), Masking)]
        stack, overrides = (*first, private, *masking), {**_OF_THE_JOBS_OWN_TRAINING, **self.config}
        if isinstance(defense := load_defense(private), Defense):
            overrides |= defense.run_defaults({"task": job.task, **overrides})
        if self.epochs:
            batch_size = min(math.ceil(people / _STEPS_PER_EPOCH), _LARGEST_BATCH)
            rounds = self.epochs * math.ceil(people / batch_size)
            overrides |= {"batch_size": batch_size, "rounds": rounds}
        labels = {"defense": _name(stack), "strength": f"target_epsilon={epsilon:g}"}
        return Cell(labels, list(overrides.items()), stack, searched=_AUDIT_OF_A_PROOF)


def shipped_candidates() -> list[Candidate]:
    file = studies_folder() / "recommend" / "candidates.yaml"
    return list(map(Candidate.model_validate, read_settings(file)["candidates"]))


def as_configured(config: Config) -> Cell:
    has_own = any(client.defenses is not None for client in config.clients.values())
    overrides: list[tuple[str, object]] = [("clients", config_as_data(config)["clients"])] if has_own else []
    label = _name(config.defenses) or ("each client's own" if has_own else "none")
    if central := config.server.central_dp:
        overrides.append(("server.central_dp", central.model_dump()))
    return Cell({"defense": f"{label} (as configured)", "strength": ""}, overrides, config.defenses)


def _name(stack: tuple[PluginEntry, ...]) -> str:
    return " + ".join(short_name(entry.name) for entry in stack)
