"""Prefix tuning (Li and Liang, 2021) through peft."""

from pydantic import Field

from defenses._adapters import require_untuned
from fedsim import Model, Tuning, add_prompt


class PrefixTuning(Tuning):
    """Trains and sends only the task head, and each layer's keys and values of virtual tokens."""

    num_virtual_tokens: int = Field(20, ge=1)
    keeps_guarantee = True

    def prepare(self, model: Model) -> None:
        import peft

        require_untuned(model, "prefix_tuning")
        add_prompt(model, peft.PrefixTuningConfig(num_virtual_tokens=self.num_virtual_tokens))
