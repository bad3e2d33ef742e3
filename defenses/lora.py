"""LoRA (Hu et al., 2021) through peft."""

from pydantic import Field

from fedsim import Strength, Tuning
from fedsim.base.errors import suggest
from fedsim.models import Model
from fedsim.models.families import family_of


class Lora(Tuning):
    """Trains and sends only low-rank adapters and the task head, and the embeddings if asked."""

    rank: int = Field(8, ge=1)
    alpha: int = Field(16, ge=1)
    # None: the attention's query and value projections.
    target_modules: tuple[str, ...] | None = Field(None, min_length=1)
    train_embeddings: bool = False
    strength = Strength("rank", 64, 1)
    undoable = True

    def prepare(self, model: Model) -> None:
        import peft

        if not model.get_input_embeddings().weight.requires_grad:
            raise ValueError("lora decides whether embeddings train. Drop freeze_embeddings beside it.")
        family = family_of(model.config)
        in_encoder = {id(tensor) for tensor in model.base_model.parameters()}
        head = [tensor for tensor in model.parameters() if id(tensor) not in in_encoder]
        targets = list(self.target_modules or family.lora_targets)
        names = [name for name, _ in model.named_modules()]
        # peft passes over a misspelt name as long as another one matches.
        if unknown := [
            target for target in targets if not any(f".{name}".endswith(f".{target}") for name in names)
        ]:
            known = sorted(
                {
                    name.rpartition(".")[2]
                    for name, layer in model.named_modules()
                    if hasattr(layer, "in_features")
                }
            )
            raise ValueError(f"lora finds no module '{unknown[0]}'. {suggest(unknown[0], known)}")
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=self.rank, lora_alpha=self.alpha, target_modules=targets), model
        )
        for tensor in head:
            tensor.requires_grad_(True)
        if self.train_embeddings:
            family.module(model, family.embeddings).requires_grad_(True)
