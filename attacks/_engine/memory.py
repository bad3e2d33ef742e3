"""How much work fits in the memory that is free."""

import torch

from fedsim import Model, free_memory

# Beyond this a CPU gains nothing from a larger stack, and loses its cache.
_CPU_TOKENS_AT_ONCE = 1024
# Floats that a token holds in one layer, for each hidden unit and for each attention weight.
_PER_HIDDEN_UNIT, _PER_ATTENTION_WEIGHT = 40, 4
# A second backward pass about triples that.
_WITH_GRAD = 3
_USABLE_SHARE = 0.5


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable
    return free_memory()


def guess_bytes(model: Model, records: int, width: int, with_grad: bool) -> int:
    config = model.config
    floats = (
        _PER_HIDDEN_UNIT * config.hidden_size + _PER_ATTENTION_WEIGHT * config.num_attention_heads * width
    )
    return 4 * records * width * config.num_hidden_layers * floats * (_WITH_GRAD if with_grad else 1)


def guesses_at_once(model: Model, records: int, width: int, with_grad: bool) -> int:
    fitting = int(_USABLE_SHARE * free_bytes(model.device)) // guess_bytes(model, records, width, with_grad)
    useful = _CPU_TOKENS_AT_ONCE // (records * width) if model.device.type == "cpu" else fitting
    return max(1, min(fitting, useful))
