"""From transformers' `TrainingArguments` to the keys of a config."""

from typing import Any, get_args

from fedsim.base.errors import InputError
from fedsim.config.schema import Schedule, TrainerKeys

_OPTIMIZERS = {"adamw_torch": "adamw", "adamw_torch_fused": "adamw", "sgd": "sgd"}
# Each changes the update in a way that fedsim does not replay.
_NOT_REPLAYED = (
    *("label_smoothing_factor", "neftune_noise_alpha", "lr_scheduler_kwargs", "optim_args"),
    *("auto_find_batch_size", "dataloader_drop_last", "load_best_model_at_end", "deepspeed", "fsdp"),
)


def trainer_keys(args: Any) -> dict[str, Any]:
    """`batch_size`, `steps` or `epochs`, and the `TrainerKeys` of a client whose `Trainer` has `args`."""
    if not hasattr(args, "per_device_train_batch_size"):
        raise InputError(f"Expected transformers' TrainingArguments, and got {type(args).__name__}.")
    given = vars(args)
    # Early releases of Python 3.11 store an Enum's name, which is its value in capitals.
    optimizer, schedule = (
        getattr(given[key], "value", given[key]).lower() for key in ("optim", "lr_scheduler_type")
    )
    by_epochs = given["max_steps"] <= 0
    unknown = [f"{key}={given[key]}" for key in _NOT_REPLAYED if given.get(key)]
    if optimizer not in _OPTIMIZERS:
        unknown.append(f"optim={optimizer}")
    if schedule not in get_args(Schedule):
        unknown.append(f"lr_scheduler_type={schedule}")
    if by_epochs and given["num_train_epochs"] % 1:
        unknown.append(f"num_train_epochs={given['num_train_epochs']}")
    if unknown:
        raise InputError(
            f"fedsim cannot replay training with {', '.join(unknown)}, and attacks would understate the leak."
        )
    return {key: given[key] for key in TrainerKeys.model_fields if key in given} | {
        "batch_size": given["per_device_train_batch_size"],
        **({"epochs": int(given["num_train_epochs"])} if by_epochs else {"steps": given["max_steps"]}),
        "optimizer": _OPTIMIZERS[optimizer],
        "lr": given["learning_rate"],
        "lr_scheduler_type": schedule,
        "warmup_steps": 0 if schedule == "constant" else given["warmup_steps"],
        "max_grad_norm": max(0, given["max_grad_norm"] or 0),
        # float16 rounds more finely, so the allowance for bfloat16 covers it.
        "bf16": given["bf16"] or given["fp16"],
    }
