"""What the families of decoders share."""

import torch

from fedsim.base.errors import InputError
from fedsim.data.tasks import Task
from fedsim.models import Model, ModelConfig
from fedsim.models.families._base import Family, Head


class Decoder(Family):
    is_causal = True
    token_types = None
    output_table = "lm_head.weight"
    sequence_head = Head(hidden="", activation="", output="score")
    head_modules = ("score", "classifier")
    takes_additive_mask = False

    def first_position(self, model: Model) -> int:
        return 0

    def check_task(self, config: ModelConfig, task: Task) -> None:
        if task.masks_tokens:
            raise InputError(
                f"A {config.model_type} model reads from left to right, so it cannot fill in masks. Set"
                " `task: causal_lm`."
            )

    def fit_config(self, config: ModelConfig, task: Task) -> None:
        """A classifier reads the last token before the padding, so it must know which token pads."""
        if not task.per_token and config.pad_token_id is None:
            last, end = config.vocab_size - 1, config.eos_token_id
            config.pad_token_id = min(end, last) if isinstance(end, int) else last

    def check_prompt(self, task: Task) -> None:
        if not task.per_token:
            raise InputError(
                "Behind a learnt prompt, a decoder's classifier reads the padding in place of a record's last"
                " token. Choose prefix tuning or LoRA."
            )

    def embedding_layers(self, model: Model) -> list[torch.nn.Module]:
        return [self.module(model, table) for table in (self.words, self.positions) if table]

    def has_no_gradient(self, name: str) -> bool:
        return False
