"""LoRA (Hu et al., 2021) through peft."""

from pydantic import Field

from defenses._adapters import inject, require_untuned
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

        require_untuned(model, "lora")
        family = family_of(model.config)
        targets = list(self.target_modules or family.lora_targets)
        family.check_lora_targets(model, targets)
        inject(model, peft.LoraConfig(r=self.rank, lora_alpha=self.alpha, target_modules=targets))
        for name, tensor in model.named_parameters() if self.freeze_a else ():
            # peft starts an embedding's adapter the other way round: its A is zero, and its B random.
            if ".lora_A." in name or ".lora_embedding_B." in name:
                tensor.requires_grad_(False)
        for layer in family.embedding_layers(model) if self.train_embeddings else ():
            layer.requires_grad_(True)
