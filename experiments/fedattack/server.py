"""The ServerApp: the configured strategy under the curious wrapper, from the last finished round on."""

import contextlib
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp import strategy as flower

from experiments.fedattack.journal import Journal
from experiments.fedattack.roster import Roster
from fedsim.attack.loading import load_attack
from fedsim.base.errors import describe_failure
from fedsim.base.files import sync
from fedsim.base.seeds import derive_seed, private_seed, seeded_numpy
from fedsim.base.tensors import Tensors
from fedsim.config.schema import DEFAULT_SERVER_LR, ServerSettings
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.trained import save_model
from fedsim.flower.arrays import to_record, views
from fedsim.flower.header import Header
from fedsim.models import trained_tensors
from fedsim.runtime.environment import active_run_folder
from fedsim.store.captures import CaptureWriter
from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress, ServerPlan
from strategies.central_dp import NoisyMean
from strategies.curious import HonestButCurious
from strategies.fedsgd import FedSGD
from strategies.secure import SecureGrid
from strategies.state import restore_state, save_state
from strategies.wrapper import FixedModel, SinglePrecision

server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    folder = active_run_folder()
    try:
        Server(grid, folder).train()
    except Exception as error:
        # `flwr run` does not pass an exception on.
        with contextlib.suppress(OSError):
            Progress.of(folder).model_copy(update={"error": describe_failure(error)}).save(folder.progress)
        raise


class Server:
    """Flower's own `Strategy.start` always begins at round 1, so the loop is here."""

    def __init__(self, grid: Grid, folder: RunFolder) -> None:
        self.folder, self.plan = folder, ServerPlan.load(folder.server_plan)
        self.journal = Journal(folder, self.plan)
        self.writer = CaptureWriter(folder.captures, self.plan.model.run_id)
        self.strategy = make_strategy(self.plan.server, self.plan.clients_per_round)
        if self.plan.capture_rounds:
            central = self.plan.server.central_dp
            self.strategy = HonestButCurious(
                self.strategy,
                self.writer,
                self.journal.to_capture,
                self.journal.captured,
                _tampering(self.plan),
                central.noise_multiplier * central.clipping_norm if central else 0.0,
            )
        self.roster = Roster(grid, self.plan, folder)
        if self.roster.fixed_seed:
            self.journal.flag_fixed_seed()
        self.learns = self.plan.server.lr != 0

    def train(self) -> None:
        done = len(self.journal.progress.rounds)
        resumed = done and self.learns
        arrays = restore_state(self.folder.server_state(done), self.strategy) if resumed else self._start()
        self.journal.begin()
        self.journal.evaluate_if_due(done, arrays, self.roster)
        for round_number in range(done + 1, self.plan.rounds + 1):
            arrays = self._round(round_number, arrays)
            self.journal.evaluate_if_due(round_number, arrays, self.roster)
        if self.learns:
            agreed = AgreedModel.of(self.plan.model)
            save_model(self.folder.model, agreed, views(arrays), self.plan.max_length)
        self.journal.finish()
        shutil.rmtree(self.folder.server_state(0).parent, ignore_errors=True)

    def _start(self) -> ArrayRecord:
        agreed = AgreedModel.of(self.plan.model)
        model = agreed.build()
        if self.plan.capture_rounds:
            self.writer.write_model(agreed, model, agreed.tokenizer())
        return to_record(trained_tensors(model))

    def _round(self, round_number: int, arrays: ArrayRecord) -> ArrayRecord:
        sampled = self.roster.sample(round_number)
        grid: Grid = sampled
        if self.plan.masking:
            heaviest = max(self.roster.examples[node] for node in grid.get_node_ids())
            weights = {"max_weight": heaviest or self.plan.masking.max_weight}
            grid = SecureGrid(sampled, self.plan.masking.model_copy(update=weights))
        replies = list(
            grid.send_and_receive(self.strategy.configure_train(round_number, arrays, ConfigRecord(), grid))
        )
        headers = list(map(Header.read, replies))
        with seeded_numpy(self._noise_seed(round_number)):
            arrays = self.strategy.aggregate_train(round_number, replies)[0] or arrays
        del replies
        if self.learns:
            state, is_last = self.folder.server_state(round_number), round_number == self.plan.rounds
            save_state(state, self.strategy, arrays, self._summed_weights(), is_last)
        self._sync(round_number)
        rounding = {"rounding_error": grid.relative_error} if isinstance(grid, SecureGrid) else {}
        dropped = {sampled.names[node]: reason for node, reason in sampled.dropped.items()}
        self.journal.round_done(round_number, headers, dropped, **rounding)
        self.folder.server_state(round_number - 1).unlink(missing_ok=True)
        if isinstance(self.strategy, HonestButCurious):
            self.strategy.sums.prune()
        return arrays

    def _summed_weights(self) -> Path | None:
        """The file in which the running sums keep the current weights."""
        return self.strategy.sums.last_weights_file if isinstance(self.strategy, HonestButCurious) else None

    def _noise_seed(self, round_number: int) -> int:
        fixed = self.plan.noise_seed
        return derive_seed(private_seed(secrets.randbits(256) if fixed is None else fixed), round_number)

    def _sync(self, round_number: int) -> None:
        """A finished round is never repeated, so its files must be on the disk before the journal says so."""
        for folder in (self.folder.captures, self.folder.server_state(round_number).parent):
            if folder.exists():
                sync(*folder.rglob("*"), folder, folder.parent)


def make_strategy(settings: ServerSettings, clients: int) -> flower.Strategy:
    # The roster samples, and the journal asks for evaluations in the rounds that want one.
    sampling: dict[str, Any] = {
        "min_train_nodes": clients,
        "min_available_nodes": clients,
        "fraction_evaluate": 0,
    }
    adaptive = {"fedadam": flower.FedAdam, "fedyogi": flower.FedYogi, "fedadagrad": flower.FedAdagrad}
    strategy: flower.Strategy
    if settings.strategy == "fedsgd":
        strategy = FedSGD(
            settings.optimizer, DEFAULT_SERVER_LR if settings.lr is None else settings.lr, **sampling
        )
    elif settings.strategy == "fedprox":
        strategy = flower.FedProx(proximal_mu=settings.proximal_mu, **sampling)
    elif settings.strategy in adaptive:
        rate = {"eta": settings.lr} if settings.lr else {}
        strategy = SinglePrecision(adaptive[settings.strategy](**sampling, **rate))
    else:
        strategy = flower.FedAvg(**sampling)
    if settings.central_dp:
        strategy = NoisyMean(strategy, settings.central_dp, clients)
    return FixedModel(strategy) if settings.lr == 0 else strategy


def _tampering(plan: ServerPlan) -> Callable[[Tensors, int], Tensors] | None:
    return load_attack(plan.tampering[0]).tamper if plan.tampering else None
