"""How natural a text is: cross-entropy under a causal model, or its pseudo form under a masked one."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from transformers.modeling_outputs import BaseModelOutput
from transformers.pytorch_utils import Conv1D

from attacks._engine.matmul import FixedMatrix
from fedsim import load_language_model

DEFAULT_LANGUAGE_MODELS = {"en": "openai-community/gpt2", "zh": "google-bert/bert-base-chinese"}
_TOKENS_AT_ONCE = 1024


class LanguageModel:
    """A masked model sees each text `passes` times, with every `passes`-th token hidden.

    For texts of up to that many tokens this is the exact pseudo-likelihood (Salazar et al., 2020).
    """

    def __init__(self, name: str, device: torch.device, passes: int, packed: bool = True) -> None:
        model, self.tokenizer, self.masked = load_language_model(name)
        self.model, self.passes = model.to(device).eval().requires_grad_(False), passes
        self._scored: dict[str, float] = {}
        if packed:
            self._use_fixed_matrices()

    @torch.no_grad()
    def cross_entropies(self, texts: Sequence[str]) -> list[float]:
        """The mean over each text's tokens."""
        # Once a text has settled, each phase draws many of the same moves.
        if fresh := [text for text in dict.fromkeys(texts) if text not in self._scored]:
            self._scored.update(zip(fresh, self._cross_entropies(fresh), strict=True))
        return [self._scored[text] for text in texts]

    def _cross_entropies(self, texts: list[str]) -> list[float]:
        limit = self.model.config.max_position_embeddings - 2
        encoded = self.tokenizer(
            texts, add_special_tokens=self.masked, truncation=True, max_length=limit
        ).input_ids
        if not self.masked:
            # A start token gives the first word a score too.
            start = self.tokenizer.bos_token_id or self.tokenizer.eos_token_id
            encoded = [ids if start is None else [start, *ids] for ids in encoded]
        at_once = max(1, _TOKENS_AT_ONCE // max(1, *map(len, encoded)))
        parts = [self._score(encoded[first : first + at_once]) for first in range(0, len(encoded), at_once)]
        return torch.cat(parts).tolist()

    def _score(self, encoded: list[list[int]]) -> torch.Tensor:
        device, width = self.model.device, max(2, *map(len, encoded))
        ids = torch.tensor([row + [0] * (width - len(row)) for row in encoded], device=device)
        lengths = torch.tensor([len(row) for row in encoded], device=device)[:, None]
        position = torch.arange(width, device=device)
        attention = position < lengths
        if not self.masked:
            logits = self.model(input_ids=ids[:, :-1], use_cache=False).logits
            losses = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none").view(
                len(ids), -1
            )
            return (losses * attention[:, 1:]).sum(1) / attention[:, 1:].sum(1).clamp_min(1)
        is_text, losses = (position > 0) & (position < lengths - 1), torch.zeros(ids.shape, device=device)
        for offset in range(min(self.passes, width - 2)):
            hidden = is_text & ((position - 1) % self.passes == offset)
            # The head is most of a small model's work, and only the hidden tokens need it.
            with self.model.base_model.register_forward_hook(functools.partial(_keep_states, hidden)):
                logits = self.model(
                    input_ids=ids.masked_fill(hidden, self.tokenizer.mask_token_id), attention_mask=attention
                ).logits
            losses[hidden] = F.cross_entropy(logits[0], ids[hidden], reduction="none")
        return losses.sum(1) / is_text.sum(1).clamp_min(1)

    def _use_fixed_matrices(self) -> None:
        for layer in self.model.modules():
            if isinstance(layer, torch.nn.Linear | Conv1D):
                matrix = FixedMatrix(layer.weight)
                layer.forward = functools.partial(  # type: ignore[method-assign]
                    _affine, matrix, layer.bias, isinstance(layer, torch.nn.Linear)
                )


def _keep_states(
    kept: torch.Tensor, encoder: torch.nn.Module, inputs: object, output: BaseModelOutput
) -> None:
    output.last_hidden_state = output.last_hidden_state[kept][None]


def _affine(
    matrix: FixedMatrix, bias: torch.Tensor | None, transposed: bool, rows: torch.Tensor
) -> torch.Tensor:
    output = matrix.times(rows, transposed)
    return output if bias is None else output.add_(bias)
