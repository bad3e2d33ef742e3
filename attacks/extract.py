"""Whether a language model writes a record's identifiers when given its start (Carlini et al., 2021)."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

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
        weights = observation.weights(), observation.reply()
        of_base, released = found = [[list[int]() for _ in prompts] for _ in weights]
        batches = list(_of_like_length(prompts))
        for done, places in enumerate(batches):
            if context.out_of_time():
                break
            for own_weights, own in zip(weights, found, strict=True):
                model.load_state_dict(own_weights, strict=False)
                for place, ids in zip(
                    places, complete(model, [prompts[each] for each in places]), strict=True
                ):
                    own[place] = ids
            context.progress(done + 1, len(batches))
        return Reconstruction(completions=released, base_completions=of_base, cut_short=not all(released))


def _of_like_length(prompts: Sequence[Prompt]) -> Iterator[list[int]]:
    waiting = sorted(range(len(prompts)), key=lambda place: -len(prompts[place].ids))
    while waiting:
        longest = prompts[waiting[0]]
        count = max(1, _TOKENS_AT_ONCE // (len(longest.ids) + longest.new_tokens))
        yield waiting[:count]
        del waiting[:count]


def complete(model: Model, prompts: Sequence[Prompt]) -> list[list[int]]:
    """Not by `generate`, which would follow the sampling and the penalties that a checkpoint asks for."""
    family, cached, lengths = family_of(model.config), 0, {len(each.ids) for each in prompts}
    if family.virtual_tokens(model) and len(lengths) > 1:
        # Padding would stand between a learnt prompt and the text, and fill a sliding window.
        by_length = {
            length: iter(complete(model, [each for each in prompts if len(each.ids) == length]))
            for length in lengths
        }
        return [next(by_length[len(each.ids)]) for each in prompts]
    rows, count = [torch.tensor(each.ids, device=model.device) for each in prompts], prompts[0].new_tokens
    ids = pad_sequence(rows, batch_first=True, padding_side="left")
    mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
    # A learnt prompt is put before every call's tokens, so it cannot go on from a cache.
    cache = (
        {}
        if family.virtual_tokens(model)
        else {str(family.cache_argument(model)): DynamicCache(), "logits_to_keep": 1}
    )
    for _ in range(count):
        positions = (mask.cumsum(1) - 1).clamp(0, family.longest_input(model) - 1)
        output = model(
            input_ids=ids[:, cached:], position_ids=positions[:, cached:], attention_mask=mask, **cache
        )
        cached = ids.shape[1] if cache else 0
        ids = torch.cat([ids, output.logits[:, -1].argmax(-1, keepdim=True)], 1)
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)
    return ids[:, -count:].tolist()
