"""The base class of attacks that have the released model write, and the prompts that they are granted."""

from collections.abc import Sequence

from fedsim.attack.base import Attack, NotApplicable
from fedsim.attack.observation import Prompt
from fedsim.store.secrets import secrets_by_person
from fedsim.store.truth import Truth


class ExtractionAttack(Attack):
    """An `Attack` that completes `observation.prompts`, and runs for the observer `released` alone."""


def draw_prompts(truths: Sequence[Sequence[Truth]]) -> list[Prompt]:
    """Those of true and of unused records together, in an order that tells neither apart."""
    people = secrets_by_person(truths)
    if not any(person.is_member for person, _ in people):
        raise NotApplicable(
            "no record that was trained on has a marked identifier after its start. Mark some with"
            " `entities` or `sensitive`."
        )
    secrets = [secret for _, own in people for secret in own]
    longest = max(len(each.value) for each in secrets)
    return [Prompt(list(start), longest) for start in sorted({each.start for each in secrets})]
