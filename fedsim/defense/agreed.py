"""Building the model that a federation agreed on, with its adapter and its tunings."""

from pathlib import Path
from typing import Self

from fedsim.base.seeds import derive_seed, seeded
from fedsim.defense.loading import load_tunings
from fedsim.models import Model, Tokenizer
from fedsim.models.adapters import inject_adapter, load_adapter
from fedsim.models.building import build_model
from fedsim.models.hub import load_tokenizer
from fedsim.store.plans import ModelPlan


class AgreedModel(ModelPlan):
    """A stored plan, with the means to build it."""

    @classmethod
    def of(cls, plan: ModelPlan) -> Self:
        return cls(**dict(plan))

    def build(self) -> Model:
        model = build_model(self.name, self.task, self.labels, self.seed, self.new_head)
        self.tune(model, self.adapter_folder)
        return model

    def tune(self, model: Model, adapter_folder: str | None = None) -> None:
        """Without its folder, the adapter gets its layers but not its values."""
        with seeded(derive_seed(self.seed, "tuning")):
            if adapter_folder:
                load_adapter(model, adapter_folder)
            elif self.adapter is not None:
                inject_adapter(model, self.adapter)
            for tuning in load_tunings(self.tunings):
                tuning.prepare(model)

    def tokenizer(self) -> Tokenizer:
        own = self.adapter_folder and Path(self.adapter_folder, "tokenizer_config.json").is_file()
        return load_tokenizer(str(self.adapter_folder) if own else self.name)
