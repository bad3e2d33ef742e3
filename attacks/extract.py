"""Whether a language model writes a record's identifiers when given its start (Carlini et al., 2021)."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from fedsim import (
    AttackContext,
    ExtractionAttack,
    Model,
    NotApplicable,
    Observation,
    Prompt,
    Reconstruction,
    family_of,
)

# With padding. It bounds the memory of the keys and values.
_TOKENS_AT_ONCE = 4096


class Extract(ExtractionAttack):
    """Has the released model and its base complete each prompt, always with their likeliest token."""

    knows_no_records = True
    works_when = "The text before an identifier is known word for word, and the model has learnt it by heart."

    @torch.no_grad()
    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        if not observation.objective.is_causal:
            raise NotApplicable(f"a model for `task: {observation.task}` writes no text.")
        model, prompts = observation.model().to(context.device), observation.prompts
        of_base, released = list[list[int]](), list[list[int]]()
        for weights, found in ((observation.weights(), of_base), (observation.reply(), released)):
            model.load_state_dict(weights, strict=False)
            found += complete(model, prompts)
            context.progress(len(of_base) + len(released), 2 * len(prompts))
        return Reconstruction(completions=released, base_completions=of_base)


def complete(model: Model, prompts: Sequence[Prompt]) -> list[list[int]]:
    waiting = sorted(range(len(prompts)), key=lambda place: -len(prompts[place].ids))
    found: dict[int, list[int]] = {}
    while waiting:
        longest = prompts[waiting[0]]
        count = max(1, _TOKENS_AT_ONCE // (len(longest.ids) + longest.new_tokens))
        places, waiting = waiting[:count], waiting[count:]
        found |= zip(
            places, _greedy(model, [prompts[place].ids for place in places], longest.new_tokens), strict=True
        )
    return [found[place] for place in range(len(prompts))]


def _greedy(model: Model, starts: Sequence[list[int]], count: int) -> list[list[int]]:
    """Not by `generate`, which would follow the sampling and the penalties that a checkpoint asks for."""
    rows = [torch.tensor(ids, device=model.device) for ids in starts]
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
    family, cache, cached = family_of(model.config), None, 0
    # A learnt prompt is put before every call's tokens, so it cannot go on from a cache.
    keeps_cache = not family.virtual_tokens(model)
    for _ in range(count):
        positions = (mask.cumsum(1) - 1).clamp(0, family.longest_input(model) - 1)
        new = {"input_ids": ids[:, cached:], "position_ids": positions[:, cached:], "attention_mask": mask}
        output = model(**new, past_key_values=cache, use_cache=keeps_cache, logits_to_keep=int(keeps_cache))
        if keeps_cache:
            cache, cached = output.past_key_values, ids.shape[1]
        ids = torch.cat([ids, output.logits[:, -1].argmax(-1, keepdim=True)], 1)
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
    return ids[:, -count:].tolist()
