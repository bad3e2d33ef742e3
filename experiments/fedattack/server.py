"""The ServerApp: the configured strategy, under the curious wrapper."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp import strategy as flower

from experiments.fedattack.journal import Journal
from fedsim.attack.loading import load_attack
from fedsim.config.schema import ServerSettings
from fedsim.flower.arrays import to_record, views
from fedsim.models import load_tokenizer, trained_tensors
from fedsim.runtime.environment import active_run_folder
from fedsim.seeds import derive_seed
from fedsim.store.captures import CaptureWriter
from fedsim.store.files import write_tensors
from fedsim.store.plans import ServerPlan
from fedsim.tensors import Tensors
from strategies.curious import HonestButCurious
from strategies.fedsgd import DEFAULT_LR, FedSGD
from strategies.strict import Strict
from strategies.wrapper import FixedModel

# Flower's own limit of an hour is too short for many clients that take turns on a CPU.
ROUND_TIMEOUT_SECONDS = 12 * 3600

server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    folder = active_run_folder()
    plan = ServerPlan.load(folder.server_plan)
    journal, writer = Journal(folder, plan, grid, ROUND_TIMEOUT_SECONDS), CaptureWriter(folder.captures)
    # Flower's central DP draws its noise from NumPy's global generator.
    np.random.seed(derive_seed(plan.model.seed, "server") % 2**32)
    inner = make_strategy(plan.server, len(plan.clients))
    curious = HonestButCurious(inner, writer, plan.capture_rounds, journal.captured, _tampering(plan))
    result = Strict(curious, journal.round_done).start(
        grid,
        _initial_arrays(plan, writer),
        plan.rounds,
        timeout=ROUND_TIMEOUT_SECONDS,
        evaluate_fn=journal.evaluate,
    )
    if result.arrays:
        write_tensors(folder.final_weights, views(result.arrays))


def make_strategy(settings: ServerSettings, clients: int) -> flower.Strategy:
    # The journal asks for evaluations itself, in the rounds that want one.
    sampling: dict[str, Any] = {
        "min_train_nodes": clients,
        "min_available_nodes": clients,
        "fraction_evaluate": 0,
    }
    adaptive = {"fedadam": flower.FedAdam, "fedyogi": flower.FedYogi, "fedadagrad": flower.FedAdagrad}
    strategy: flower.Strategy
    if settings.strategy == "fedsgd":
        strategy = FedSGD(settings.optimizer, DEFAULT_LR if settings.lr is None else settings.lr, **sampling)
    elif settings.strategy == "fedprox":
        strategy = flower.FedProx(proximal_mu=settings.proximal_mu, **sampling)
    elif settings.strategy in adaptive:
        strategy = adaptive[settings.strategy](**sampling, **({"eta": settings.lr} if settings.lr else {}))
    else:
        strategy = flower.FedAvg(**sampling)
    if dp := settings.central_dp:
        strategy = flower.DifferentialPrivacyClientSideFixedClipping(
            strategy, dp.noise_multiplier, dp.clipping_norm, clients
        )
    return FixedModel(strategy) if settings.lr == 0 else strategy


def _initial_arrays(plan: ServerPlan, writer: CaptureWriter) -> ArrayRecord:
    model = plan.model.build()
    if plan.capture_rounds:
        writer.write_model(plan.model, model, load_tokenizer(plan.model.name))
    return to_record(trained_tensors(model))


def _tampering(plan: ServerPlan) -> Callable[[Tensors, int], Tensors] | None:
    attacks = [load_attack(entry) for entry in plan.tampering]

    def tamper(weights: Tensors, round_number: int) -> Tensors:
        return functools.reduce(lambda sent, attack: attack.tamper(sent, round_number), attacks, weights)

    return tamper if attacks else None
