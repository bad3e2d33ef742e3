"""IA3 (Liu et al., 2022) through peft."""

from defenses._adapters import inject, require_untuned
from fedsim import Model, Tuning, family_of


class Ia3(Tuning):
    """Trains and sends only the task head, and vectors that rescale keys, values and activations."""

    undoable = True
    keeps_guarantee = True

    def prepare(self, model: Model) -> None:
        import peft

        require_untuned(model, "ia3")
        # On BERT these are peft's defaults, whose `output.dense` also ends the attention's output layer.
        parts = family_of(model.config).layer_parts
        targets = list(dict.fromkeys([parts.key, parts.value, parts.contract]))
        inject(model, peft.IA3Config(target_modules=targets, feedforward_modules=[parts.contract]))
