"""What the tunings that add tensors through peft have in common."""

from typing import Any

from fedsim import Model, family_of


def require_untuned(model: Model, name: str) -> None:
    if hasattr(model, "peft_config") or not model.get_input_embeddings().weight.requires_grad:
        raise ValueError(f"{name} decides whether embeddings train. Drop the other defense that does.")


def inject(model: Model, config: Any) -> None:
    """peft freezes all but the adapter. The head trains as well."""
    import peft

    family = family_of(model.config)
    head, config.fan_in_fan_out = family.head_tensors(model), family.transposes_weights
    peft.inject_adapter_in_model(config, model)
    for tensor in head:
        tensor.requires_grad_(True)
