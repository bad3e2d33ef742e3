"""BitFit (Ben Zaken et al., 2022), which suits DP-SGD since few weights take noise (Bu et al., 2022)."""

from fedsim import Model, Tuning


class BiasesOnly(Tuning):
    """Trains and sends only the encoder's biases and the task head."""

    undoable = True
    keeps_guarantee = True

    def prepare(self, model: Model) -> None:
        if hasattr(model, "peft_config"):
            raise ValueError("biases_only would freeze the adapter. Keep one of the two.")
        for name, tensor in model.base_model.named_parameters():
            if not name.endswith("bias"):
                tensor.requires_grad_(False)
