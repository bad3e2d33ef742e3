"""The two layers between a classifier's [CLS] state and its logits, which a tampering server rewrites."""

from collections.abc import Collection
from typing import NamedTuple

from fedsim import NotApplicable, Tensors

_LAYOUTS = (
    ("pooler.dense", "classifier", "tanh"),
    ("classifier.dense", "classifier.out_proj", "tanh"),
    ("pre_classifier", "classifier", "relu"),
)
# Of a LayerNorm's output entries, where its weights are not sent.
_USUAL_SIZE = 0.6


class Head(NamedTuple):
    hidden: str
    output: str
    activation: str

    @classmethod
    def among(cls, names: Collection[str]) -> "Head":
        for hidden, output, activation in _LAYOUTS:
            for name in names:
                if name.endswith(f"{hidden}.weight") and f"{output}.weight" in names:
                    return cls(name.removesuffix(".weight"), output, activation)
        raise NotApplicable("no pooler is trained. It needs `task: classification`, and on BERT no LoRA.")

    def input_norm(self, weights: Tensors) -> float:
        """About the length of the [CLS] state, going by the last LayerNorm."""
        norms = [name for name in weights if name.lower().replace("_", "").endswith("layernorm.weight")]
        if not norms:
            return _USUAL_SIZE * weights[f"{self.hidden}.weight"].shape[1] ** 0.5
        return float(weights[norms[-1]].norm())
