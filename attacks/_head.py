"""The two layers between a classifier's [CLS] state and its logits, which a tampering server rewrites."""

from collections.abc import Collection

from fedsim import Head, NotApplicable, Tensors, family_among

# The usual size of a LayerNorm's output entries, for when its weights are not sent.
_USUAL_SIZE = 0.6


def trained_head(names: Collection[str]) -> Head:
    head = family_among(names).sequence_head
    if f"{head.hidden}.weight" not in names or f"{head.output}.weight" not in names:
        raise NotApplicable(
            "no pooler is trained. It needs an encoder, `task: classification`, and on BERT no LoRA."
        )
    return head


def state_norm(weights: Tensors) -> float:
    """About the length of the [CLS] state, going by the last LayerNorm."""
    if scale := family_among(weights).last_norm(weights):
        return float(weights[scale].norm())
    return _USUAL_SIZE * weights[f"{trained_head(weights).hidden}.weight"].shape[1] ** 0.5
