"""Building the model that a federation agreed on, with its adapter and its tunings."""

import random
from pathlib import Path
from typing import Self

from fedsim.base.seeds import derive_seed, seeded
from fedsim.data.corpus import read_corpus
from fedsim.data.encoding import IGNORED, Encoded, as_given, next_token_labels
from fedsim.data.source import DataSource
from fedsim.data.synthetic import DOMAINS, generate
from fedsim.data.tasks import Task, find_task
from fedsim.data.turns import set_writing
from fedsim.defense.loading import load_tunings
from fedsim.models import Model, Tokenizer
from fedsim.models.adapters import inject_adapter, load_adapter
from fedsim.models.building import build_model
from fedsim.models.families import family_of
from fedsim.models.hub import fingerprint, load_tokenizer
from fedsim.store.plans import ModelPlan


class AgreedModel(ModelPlan):
    """The model that the federation agreed on: its `name`, `task`, `objective`, `labels` and `language`, with
    `build()` and `tokenizer()`.
    """

    @classmethod
    def of(cls, plan: ModelPlan) -> Self:
        return cls(**dict(plan))

    @property
    def objective(self) -> Task:
        return find_task(self.task)

    def build(self) -> Model:
        model = build_model(self.name, self.task, self.labels, self.seed, self.new_head)
        family_of(model.config).set_segments(model.config, self.tokenizer() if self.pairs else None)
        self.tune(model, self.adapter_folder)
        return model

    def tune(self, model: Model, adapter_folder: str | None = None) -> None:
        # Without its folder, the adapter gets its layers but not its values.
        with seeded(derive_seed(self.seed, "tuning")):
            if adapter_folder:
                load_adapter(model, adapter_folder)
            elif self.adapter is not None:
                inject_adapter(model, self.adapter)
            for tuning in load_tunings(self.tunings):
                tuning.prepare(model)

    def tokenizer(self) -> Tokenizer:
        has_tokenizer = self.adapter_folder and Path(self.adapter_folder, "tokenizer_config.json").is_file()
        return self.for_the_task(load_tokenizer(str(self.adapter_folder) if has_tokenizer else self.name))

    def for_the_task(self, tokenizer: Tokenizer) -> Tokenizer:
        # It changes `tokenizer`.
        if self.objective.is_causal:
            set_writing(tokenizer, self.answers_only, self.chat_template)
        return tokenizer

    def fingerprint(self) -> list[list[tuple[str, int, int]]]:
        """A cache key that changes with its files of weights."""
        return [fingerprint(name) for name in (self.name, self.adapter_folder) if name]

    def public_records(self, file: str | None, count: int, max_length: int, seed: int) -> list[Encoded]:
        """Public or else synthetic text with random labels, for `Batch.of`."""
        if file:
            records = read_corpus(DataSource(path=file), self.language).records
        else:
            records = [record for domain in DOMAINS for record in generate(domain, self.language, seed).train]
        rng, tokenizer, task, encoded = random.Random(seed), self.tokenizer(), self.objective, []
        targets, classes = task.choices(len(self.labels))
        for record in rng.choices(records, k=count):
            ids = tokenizer(*record.parts, truncation=True, max_length=max_length).input_ids
            labels = rng.choices(range(classes or 1), k=len(ids) - 2 if task.per_token else targets)
            labels = [IGNORED, *labels, IGNORED][: len(ids)] if task.per_token else labels
            encoded.append(Encoded(ids, next_token_labels(ids) if task.is_causal else labels, []))
        return as_given(encoded, tokenizer, self.task, seed)
