"""What the tunings that add tensors through peft have in common."""

from fedsim import Model


def require_untuned(model: Model, name: str) -> None:
    if hasattr(model, "peft_config") or not model.get_input_embeddings().weight.requires_grad:
        raise ValueError(f"{name} decides whether embeddings train. Drop the other defense that does.")


def inject(model: Model, config: object) -> None:
    """peft freezes all but the adapter. The head trains as well."""
    import peft

    in_encoder = {id(tensor) for tensor in model.base_model.parameters()}
    head = [tensor for tensor in model.parameters() if id(tensor) not in in_encoder]
    peft.inject_adapter_in_model(config, model)
    for tensor in head:
        tensor.requires_grad_(True)
