"""The bound for each capture of a run. It needs the true batch, so it is a part of scoring."""

import math
import statistics
from typing import Any

import torch

from fedsim.attack.base import NotApplicable
from fedsim.attack.observation import CaptureFolder, Observation
from fedsim.base.files import read_json, write_json
from fedsim.base.plugins import short_name
from fedsim.base.progress import Report, Tracker
from fedsim.base.seeds import derive_seed
from fedsim.base.tensors import choose_device
from fedsim.config.schema import BoundSettings
from fedsim.defense.signal import Signal
from fedsim.fisher.bounds import bayes_bound, trace_bound
from fedsim.fisher.probes import text_mask
from fedsim.fisher.update import as_sent, fisher_trace, mean_gradient
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Truth, read_truth
from fedsim.training.batches import Batch


def write_bounds(
    folder: RunFolder, captures: CaptureFolder, settings: BoundSettings, device: str, track: Tracker
) -> None:
    for observation in captures.observations():
        file, asked = folder.bound(observation.client, observation.round), settings.model_dump()
        truths = [read_truth(folder, [name], observation.round) for name in observation.contributors]
        if not all(truths) or (file.exists() and read_json(file)["settings"] == asked):
            continue
        report = track(f"bound on {observation.client}, round {observation.round}")
        try:
            found = {
                "status": "ok",
                **_bound(observation, [each for each in truths if each], settings, device, report),
            }
        except NotApplicable as reason:
            found = {"status": "not_applicable", "reason": str(reason)}
        write_json(file, {**found, "settings": asked})


def _bound(
    observation: Observation, truths: list[Truth], settings: BoundSettings, device: str, report: Report
) -> dict[str, Any]:
    """Errors are root mean squares for one token's vector."""
    captures, training = observation._folder, observation.training
    if observation._capture.uneven_defenses or any(
        truth.undefended != truths[0].undefended for truth in truths
    ):
        raise NotApplicable("the clients in this sum trained with different settings or defenses.")
    if not all(record.labels for truth in truths for record in truth.records):
        raise NotApplicable("the truth holds no labels.")
    model = observation.model().to(choose_device(device))
    rounds = [
        [Batch.of([record.encoded() for record in batch], model) for batch in truth.batches]
        for truth in truths
    ]
    tokens = sum(int(text_mask(batch).sum()) for batches in rounds for batch in batches if len(batch))
    if not tokens:
        raise NotApplicable("the batch holds no text.")
    defenses = [(short_name(entry.name), captures.load(entry)) for entry in observation.defenses]
    probes, traces, noisy = (
        torch.Generator().manual_seed(derive_seed(captures.plan.seed, "probes")),
        [],
        False,
    )
    for done in range(settings.probes):
        total: Signal | None = None
        for seed, batches in enumerate(rounds):
            sent = as_sent(
                mean_gradient(model, batches, training, probes, seed), defenses, captures.plan, seed
            )
            total = sent.scaled(observation._capture.shares[seed]).plus(total)
        assert total
        noisy = bool(total.variance) and all(
            torch.as_tensor(variance).min() > 0 for variance in total.variance.values()
        )
        traces.append(fisher_trace(total, settings.assumed_noise))
        report(done + 1, settings.probes)
    trace, table = statistics.fmean(traces), model.get_input_embeddings().weight.detach()
    if not trace > 0:
        raise NotApplicable("the update does not depend on the text, or its Jacobian overflows.")
    unknowns, finite = tokens * table.shape[1], math.isfinite(trace)
    return {
        "fisher_trace": trace if finite else None,
        "relative_error": statistics.stdev(traces) / trace / len(traces) ** 0.5
        if finite and traces[1:]
        else None,
        "assumed_noise": 0.0 if noisy else settings.assumed_noise,
        "trace_bound": (trace_bound(unknowns, trace) / tokens) ** 0.5,
        "bayes_bound": (bayes_bound(unknowns, trace, float(table.var(0).mean())) / tokens) ** 0.5,
    }
