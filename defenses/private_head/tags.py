"""What IOB2 tags say of one another. None of it is learnt, so it costs no budget."""

from collections.abc import Sequence

import torch

from fedsim import Batch

OUTSIDE = "O"
# Added to a path's logits: for beginning an entity, for going on with it, for beginning one directly after
# another of its type, and for an inside tag that continues nothing.
_BEGIN, _GO_ON, _SPLIT, _ILL_FORMED = -1.0, 1.0, -3.0, -1e4


def inside_tags(tags: Sequence[str]) -> list[int]:
    """For each tag, the one that continues it."""
    places = {tag: place for place, tag in enumerate(tags)}
    return [places.get(f"I-{tag[2:]}", place) for place, tag in enumerate(tags)]


def inner_tokens(mask: torch.Tensor) -> torch.Tensor:
    """All but the padding, and the special token at each end."""
    seen = mask.long().cumsum(1)
    return mask.bool() & (seen > 1) & (seen < seen[:, -1:])


def on_every_piece(batch: Batch, tags: Sequence[str]) -> torch.Tensor:
    """The batch's labels, with a word's later pieces continuing its first."""
    is_first = batch.labels != batch.IGNORED
    places = torch.arange(is_first.shape[1], device=is_first.device)
    of_word = batch.labels.gather(1, (places * is_first).cummax(1).values)
    continued = of_word.new_tensor(inside_tags(tags))[of_word.clamp_min(0)]
    is_later = ~is_first & (of_word != batch.IGNORED) & inner_tokens(batch.mask)
    return torch.where(is_later, continued, batch.labels)


def transitions(tags: Sequence[str]) -> torch.Tensor:
    """With the axes (earlier tag, later tag)."""

    def score(earlier: str, later: str) -> float:
        same_type = earlier != OUTSIDE and earlier[2:] == later[2:]
        if later.startswith("I-"):
            return _GO_ON if same_type else _ILL_FORMED
        return 0.0 if later == OUTSIDE else _BEGIN + (_SPLIT if same_type else 0.0)

    return torch.tensor([[score(earlier, later) for later in tags] for earlier in tags])


def decode(logits: torch.Tensor, mask: torch.Tensor, tags: Sequence[str]) -> torch.Tensor:
    """For each token and tag, the score of the best path through it. The largest are Viterbi's path."""
    only_outside = logits.new_tensor([0.0 if tag == OUTSIDE else _ILL_FORMED for tag in tags])
    scores = torch.where(inner_tokens(mask)[..., None], logits, only_outside)
    moves = transitions(tags).to(logits)

    def best_before(tokens: Sequence[torch.Tensor], moves: torch.Tensor) -> torch.Tensor:
        best = [torch.zeros_like(tokens[0])]
        for token in tokens[:-1]:
            reached = ((best[-1] + token)[..., None] + moves).amax(1)
            best.append(reached - reached.amax(1, keepdim=True))
        return torch.stack(best, 1)

    tokens = scores.unbind(1)
    return best_before(tokens, moves) + scores + best_before(tokens[::-1], moves.T).flip(1)
