"""Prompt tuning (Lester et al., 2021) through peft."""

from pydantic import Field

from defenses._adapters import require_untuned
from fedsim import Model, Tuning, add_prompt


class PromptTuning(Tuning):
    """Trains and sends only the task head, and the embeddings of virtual tokens that open each record."""

    num_virtual_tokens: int = Field(20, ge=1)
    keeps_guarantee = True

    def prepare(self, model: Model) -> None:
        import peft

        require_untuned(model, "prompt_tuning")
        add_prompt(model, peft.PromptTuningConfig(num_virtual_tokens=self.num_virtual_tokens))
