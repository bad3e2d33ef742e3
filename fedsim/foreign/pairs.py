"""Whether another app trains on pairs of texts. That is a setting of the app, which its server knows."""

from fedsim.attack.observation import CaptureFolder
from fedsim.store.captures import MODEL_FOLDER, MODEL_PLAN
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Seen


def take_over_pairs(folder: RunFolder) -> None:
    """Where `RecordTruth` has seen pairs, put that in the captures' plan, as if it had been declared."""
    captures = CaptureFolder(folder.captures)
    files = {folder.seen(name) for each in captures.observations() for name in each.contributors}
    seen = [Seen.load(file) for file in files if file.exists()]
    is_pair = [ids.count(captures.tokenizer.sep_token_id) > 1 for each in seen for ids in each.records]
    segments = [count for each in seen for count in each.second_segments if count is not None]
    # A stray separator in a text makes no app of pairs.
    if segments and (any(segments) or 2 * sum(is_pair) > len(is_pair)):
        plan = captures.plan.model_copy(update={"pairs": True, "segment_ids": any(segments)})
        plan.save(folder.captures / MODEL_FOLDER / MODEL_PLAN)
