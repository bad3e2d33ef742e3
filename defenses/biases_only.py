"""BitFit (Ben Zaken et al., 2022), which suits DP-SGD since few weights take noise (Bu et al., 2022)."""

from fedsim import Model, Tuning, family_of


class BiasesOnly(Tuning):
    """Trains and sends only the encoder's biases and the task head."""

    undoable = True
    keeps_guarantee = True

    def prepare(self, model: Model) -> None:
        if hasattr(model, "peft_config"):
            raise ValueError("biases_only would freeze the adapter. Keep one of the two.")
        biases = [tensor for name, tensor in model.base_model.named_parameters() if name.endswith("bias")]
        kept = {id(tensor) for tensor in (*biases, *family_of(model.config).head_tensors(model))}
        if not kept:
            raise ValueError(
                f"biases_only leaves nothing to train: a {model.config.model_type} model has none."
            )
        for tensor in model.parameters():
            if id(tensor) not in kept:
                tensor.requires_grad_(False)
