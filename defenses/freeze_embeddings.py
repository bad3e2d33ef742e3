"""Frozen embeddings."""

from fedsim import Tuning
from fedsim.models import Model


class FreezeEmbeddings(Tuning):
    """Leaves the embedding layer untrained and unsent: all of it, or the word table alone."""

    words_only: bool = False

    def prepare(self, model: Model) -> None:
        frozen = model.get_input_embeddings() if self.words_only else model.base_model.embeddings
        if hasattr(model, "peft_config"):
            raise ValueError("lora decides whether embeddings train. Drop freeze_embeddings beside it.")
        frozen.requires_grad_(False)
