"""Frozen embeddings."""

from fedsim import Model, Tuning, family_of


class FreezeEmbeddings(Tuning):
    """Leaves the embedding layer untrained and unsent: all of it, or the word table alone."""

    words_only: bool = False
    undoable = True
    keeps_guarantee = True

    def prepare(self, model: Model) -> None:
        if hasattr(model, "peft_config"):
            raise ValueError("An adapter decides whether embeddings train. Drop freeze_embeddings beside it.")
        family = family_of(model.config)
        for layer in (
            [family.module(model, family.words)] if self.words_only else family.embedding_layers(model)
        ):
            layer.requires_grad_(False)
