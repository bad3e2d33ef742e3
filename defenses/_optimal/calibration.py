"""Moments from public text on the starting model, cached on disk.

A matrix's moments are kept as the product of its row and column means. That averages out the noise of a few
probes, and an embedding table's are the same for every row, so that they say nothing of rare tokens.
"""

import contextlib
import functools
import hashlib
import json
import os
from collections import defaultdict
from pathlib import Path

import torch

from defenses._optimal.moments import Moments
from fedsim import (
    AgreedModel,
    Batch,
    Linearised,
    Refusal,
    Tensors,
    family_of,
    read_tensors,
    seeded,
    trained_tensors,
    write_tensors,
)

_VERSION = 1
_RECORDS, _TOKENS = 4, 32
# Other records than the built-in clients have.
_PUBLIC_SEED = 7919


def calibrate(plan: AgreedModel, text: str | None, batches: int) -> Moments:
    content = hashlib.sha256(Path(text).read_bytes()).hexdigest() if text and Path(text).is_file() else text
    sources = plan.fingerprint()
    agreed = plan.model_dump_json(exclude={"run_id"})
    key = hashlib.sha256(json.dumps([_VERSION, agreed, sources, content, batches]).encode()).hexdigest()[:32]
    cache = Path(os.environ.get("FEDSIM_CACHE") or Path.home() / ".cache" / "fedsim")
    stored = _cached(cache / f"{key}.safetensors", agreed, text, batches)

    def expand(kind: str, name: str) -> torch.Tensor:
        columns, rows = stored[f"{kind}/columns/{name}"], stored.get(f"{kind}/rows/{name}")
        return columns if rows is None else rows[:, None] / rows.mean().clamp_min(1e-37) * columns

    shapes = {
        key.removeprefix("shape/"): tuple(stored[key].tolist()) for key in stored if key.startswith("shape/")
    }
    return Moments(
        dict(sorted(shapes.items())),
        functools.partial(expand, "sensitivity"),
        functools.partial(expand, "energy"),
    )


@functools.lru_cache(maxsize=4)
def _cached(file: Path, plan: str, text: str | None, batches: int) -> Tensors:
    with contextlib.suppress(ValueError):
        return read_tensors(file)
    with seeded(_PUBLIC_SEED):
        measured = _measure(AgreedModel.model_validate_json(plan), text, batches)
    with contextlib.suppress(OSError):
        write_tensors(file, measured)
    return measured


def _measure(plan: AgreedModel, text: str | None, batches: int) -> Tensors:
    model, generator = plan.build().eval(), torch.Generator().manual_seed(_PUBLIC_SEED)
    for tensor in trained_tensors(model).values():
        if tensor.dim() == 2 and not tensor.any():
            # LoRA's B starts at zero, and until it has moved, A has no gradient to measure.
            torch.nn.init.normal_(tensor, std=1e-3)
    records = plan.public_records(text, batches * _RECORDS, _TOKENS, _PUBLIC_SEED)
    sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(()))
    for start in range(0, len(records), _RECORDS):
        batch = Batch.of(records[start : start + _RECORDS], model)
        linear = Linearised(model, batch)
        for kind, tensors in (
            ("energy", linear.gradient),
            ("sensitivity", linear.along(linear.draw_probe(generator))),
        ):
            for name, tensor in tensors.items():
                squares = torch.atleast_2d(tensor.square()) / batches
                sums[f"{kind}/columns/{name}"] = sums[f"{kind}/columns/{name}"] + squares.mean(0)
                if tensor.dim() == 2 and not family_of(model.config).is_embedding_table(name):
                    sums[f"{kind}/rows/{name}"] = sums[f"{kind}/rows/{name}"] + squares.mean(1)
        del linear, tensors
    if not all(total.isfinite().all() for total in sums.values()):
        raise Refusal("calibration met a gradient that is not finite. Check the model's weights.")
    return {
        **sums,
        **{f"shape/{name}": torch.tensor(tensor.shape) for name, tensor in trained_tensors(model).items()},
    }
