"""Whether a client's defenses leave a proof of differential privacy whole. Each fault ends a "because"."""

from collections.abc import Sequence

from fedsim.defense.base import Defense, Masking, Tuning, overrides
from fedsim.defense.stacking import Listed, changes_update

_FLOWER_MODS = "flwr.clientapp.mod."


def account_fault(stack: Sequence[Listed]) -> str | None:
    """Why the client's own account proves nothing. What only changes a private update cannot void it."""
    for listed in stack:
        # Not inherited: a subclass may change what its parent's author vouched for.
        if _reaches_records(listed.mod) and not vars(type(listed.mod)).get("keeps_guarantee"):
            return (
                f"the defense '{listed.name}' can reach the records, and does not declare `keeps_guarantee`"
            )
    return _plain_mod_fault(stack)


def clipping_fault(stack: Sequence[Listed]) -> str | None:
    """Why the client's update may be longer than the norm that central noise is sized for."""
    changing = [each for each in stack if changes_update(each.mod) and not isinstance(each.mod, Masking)]
    if not changing or changing[-1].name != "fixedclipping_mod" or not _is_flowers(changing[-1]):
        return "Flower's fixedclipping_mod is not the last defense to change the update"
    return _plain_mod_fault(stack)


def _reaches_records(mod: object) -> bool:
    """One that configures last can replace the private gradient, and a tuning can mix records."""
    return isinstance(mod, Defense) and (
        mod.reports_epsilon
        or mod.configures_last
        or isinstance(mod, Tuning)
        or overrides(mod, "rewrite")
        or overrides(mod, "loss")
    )


def _plain_mod_fault(stack: Sequence[Listed]) -> str | None:
    """A plain mod can train twice on the same noise, or change what its reply weighs."""
    for listed in stack:
        if not isinstance(listed.mod, Defense) and not _is_flowers(listed):
            return f"the plain mod '{listed.name}' controls the client's round, and is not one of Flower's"
    return None


def _is_flowers(listed: Listed) -> bool:
    return getattr(listed.mod, "__module__", "").startswith(_FLOWER_MODS)
