"""LoRA (Hu et al., 2021) through peft."""

from pydantic import Field

from fedsim import Model, Strength, Tuning, family_of


class Lora(Tuning):
    """Trains and sends only low-rank adapters and the task head, and the embeddings if asked."""

    rank: int = Field(8, ge=1)
    alpha: int = Field(16, ge=1)
    # None: the attention's query and value projections.
    target_modules: tuple[str, ...] | None = Field(None, min_length=1)
    train_embeddings: bool = False
    # Train B alone (Sun et al., 2024), so that noise on A is never multiplied by noise on B.
    freeze_a: bool = False
    strength = Strength("rank", 64, 1)
    undoable = True
    keeps_guarantee = True

    def prepare(self, model: Model) -> None:
        import peft

        if not model.get_input_embeddings().weight.requires_grad:
            raise ValueError(
                "lora decides whether embeddings train. Drop freeze_embeddings or biases_only beside it."
            )
        family = family_of(model.config)
        in_encoder = {id(tensor) for tensor in model.base_model.parameters()}
        head = [tensor for tensor in model.parameters() if id(tensor) not in in_encoder]
        targets = list(self.target_modules or family.lora_targets)
        family.check_lora_targets(model, targets)
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=self.rank, lora_alpha=self.alpha, target_modules=targets), model
        )
        for tensor in head:
            tensor.requires_grad_(True)
        for name, tensor in model.named_parameters() if self.freeze_a else ():
            # peft starts an embedding's adapter the other way round: its A is zero, and its B random.
            if ".lora_A." in name or ".lora_embedding_B." in name:
                tensor.requires_grad_(False)
        if self.train_embeddings:
            family.module(model, family.embeddings).requires_grad_(True)
