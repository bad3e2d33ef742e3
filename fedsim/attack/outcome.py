"""From what an attack returned to the fields of a stored attempt."""

import math
from collections.abc import Iterator, Sequence, Sized
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from fedsim.attack.base import Reconstruction
from fedsim.attack.candidates import Grant
from fedsim.attack.imitation import Imitator
from fedsim.attack.observation import Allowance, Observation
from fedsim.data.records import PAIR_DIVIDER, PAIR_SEPARATOR
from fedsim.decision.policy import POLICY
from fedsim.models import Model, Tokenizer
from fedsim.models.families import family_among, family_of
from fedsim.models.names import is_adapter_tensor, is_bias_or_norm
from fedsim.models.text import as_text, text_ids
from fedsim.store.attempts import Attempt, Lineup
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Seen


def common_weaknesses(observation: Observation, allowance: Allowance) -> Iterator[str]:
    """What hinders every attack on this update, and no defense accounts for."""
    capture = observation._capture
    yield from capture.weaknesses
    if capture.half_precision:
        yield "weights that were rounded to half precision"
    if capture.declared and capture.defenses and allowance.noise_share <= POLICY.noise_confirms:
        yield "defenses that the update does not confirm"
    training, is_hidden = capture.training, allowance.noise_share >= POLICY.noise_dominates
    # Beside Adam's steps it is slight.
    is_changed = capture.defenses or capture.rounds or capture.without_decay
    if training.optimizer == "sgd" and training.decay_rate and is_changed and not is_hidden:
        yield "SGD's weight decay, which it cannot take out"
    # The control trains every weight, so its success says nothing of a test's power on adapters.
    if observation.candidates and not is_hidden:
        family = family_among(capture.tensors)
        trained = [name for name in capture.tensors if not training.freezes(name)]
        in_encoder = list(filter(family.is_in_encoder, trained))
        if any(map(is_adapter_tensor, capture.tensors)):
            yield "adapters that no noise hides"
        elif in_encoder and all(map(is_bias_or_norm, in_encoder)):
            yield "biases and norms that no noise hides"


def against_the_truth(observation: Observation, folder: RunFolder) -> Iterator[str]:
    """What `RecordTruth` saw of another app's inputs, where attacks take them to be otherwise."""
    files = [file for file in map(folder.seen, observation.contributors) if file.exists()]
    for seen in map(Seen.load, files):
        config = observation.model_config
        family, model = family_of(config), cast(Model, SimpleNamespace(config=config))
        for ids, given in zip(seen.records, seen.second_segments, strict=False):
            assumed = family.segments(model, torch.tensor(ids))
            if given not in (None, 0 if assumed is None else int(assumed.sum())):
                yield "segment ids other than the tokenizer's"
                return


def over_stretches(attempts: Sequence[Attempt], stretches: Sequence[Observation], pooled: bool) -> Attempt:
    """One attempt for the whole training. If `pooled`, the last scores hold all the evidence already."""
    last = attempts[-1]
    fields = {
        "pooled_rounds": [number for each in stretches for number in each.rounds],
        "seconds": round(sum(each.seconds for each in attempts), 3),
        "weaknesses": list(dict.fromkeys(name for each in attempts for name in each.weaknesses)),
        "notes": list(dict.fromkeys(note for each in attempts for note in each.notes)),
        "cut_short": any(each.cut_short for each in attempts),
        "adaptive": all(each.adaptive for each in attempts),
        "not_allowed_for": list(dict.fromkeys(name for each in attempts for name in each.not_allowed_for)),
        "noise_share": min(each.noise_share for each in attempts),
        "nominal_records": None,
    }
    if last.scores is not None and not pooled:
        scores = np.array([each.scores for each in attempts])
        spread = scores.std(1, keepdims=True)
        fields["scores"] = (
            ((scores - scores.mean(1, keepdims=True)) / np.where(spread, spread, 1)).sum(0).tolist()
        )
    return last.model_copy(update=fields)


def recovered(found: Reconstruction, tokenizer: Tokenizer, grant: Grant) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if found.confidence is not None:
        fields["confidence"] = [round(float(each), 4) for each in found.confidence]
    if found.certified is not None:
        fields["certified"] = [bool(each) for each in found.certified]
    if found.scores is not None:
        return fields | _scores(found, found.scores, grant)
    if found.completions is not None:
        if not len(grant.prompts) == len(found.completions) == len(found.base_completions) > 0:
            raise ValueError("only an ExtractionAttack has prompts, and each model completes every one once.")
        both = {"completions": found.completions, "base_completions": found.base_completions}
        lists = {key: [list(map(int, ids)) for ids in each] for key, each in both.items()}
        return {"prompts": [each.ids for each in grant.prompts], **lists}
    if found.token_set is not None:
        tokens = [int(token) for token in found.token_set]
        return fields | {
            "token_set": tokens,
            "certified": None if found.certified is None else [any(found.certified)],
            "texts": [" ".join(tokenizer.convert_ids_to_tokens(tokens))],
        }
    if found.texts is not None:
        return fields | {
            "ids": [text_ids(text, tokenizer) for text in found.texts],
            "texts": [text.replace(PAIR_SEPARATOR, PAIR_DIVIDER) for text in found.texts],
        }
    ids = [[int(token) for token in record] for record in found.ids or ()]
    return fields | {"ids": ids, "texts": [as_text(record, tokenizer) for record in ids]}


def with_reading_back(fields: dict[str, Any], imitator: Imitator, tokenizer: Tokenizer) -> dict[str, Any]:
    """What changes in the fields of `recovered` once the defenses' `read_back` has read them."""
    if tokens := imitator.tokens_read_back(fields.get("token_set", [])):
        return {"read_back": tokens, "texts": [" ".join(tokenizer.convert_ids_to_tokens(tokens[0]))]}
    if texts := imitator.texts_read_back(fields.get("ids", [])):
        return {"read_back": texts, "texts": [as_text(ids, tokenizer) for ids in texts]}
    return {}


def _scores(found: Reconstruction, scores: Sequence[float], grant: Grant) -> dict[str, Any]:
    if not grant.candidates:
        raise ValueError("only a subclass of fedsim.MembershipAttack has candidates to give scores for.")
    lineups = zip(grant.lineups, found.lineup_scores, strict=True) if len(found.lineup_scores) else ()
    return {
        "scores": _one_each(scores, grant.candidates),
        "baselines": {
            name: _one_each(baseline, grant.candidates) for name, baseline in found.baselines.items()
        },
        "candidates": [each.ids for each in grant.candidates],
        "candidate_places": grant.places,
        "lineups": [
            Lineup(
                type=kind, records=[each.ids for each in records], scores=_one_each(lineup_scores, records)
            )
            for (kind, records), lineup_scores in lineups
        ],
    }


def _one_each(scores: Sequence[float], candidates: Sized) -> list[float]:
    numbers = [float(each) for each in scores]
    if len(numbers) != len(candidates):
        raise ValueError(f"it gave {len(numbers)} scores for {len(candidates)} candidates.")
    if not all(map(math.isfinite, numbers)):
        raise ValueError("it gave a score that is not a finite number.")
    return numbers
