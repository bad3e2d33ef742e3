"""Sentences on a model's utility. None gives a score without its trivial baseline."""

from fedsim.store.results import Results, Utility

_METRICS = {"f1": "entity F1", "micro_f1": "micro-F1", "accuracy": "accuracy"}


def metric_name(utility: Utility) -> str:
    return _METRICS.get(utility.metric or "", str(utility.metric))


def baseline_name(utility: Utility) -> str:
    return "base model" if utility.is_perplexity else "trivial baseline"


def no_gain(utility: Utility) -> str:
    """A language model that has learnt its records by heart does worse than its base too."""
    return (
        "The model is no better than its base"
        if utility.is_perplexity
        else "The model has learnt nothing yet"
    )


def beside_baseline(utility: Utility, split: str = "test") -> str:
    """Such as: 93.3 (trivial baseline 93.3, macro-F1 48.3)."""
    if (value := getattr(utility, split)) is None:
        return "-"
    others = {baseline_name(utility): utility.trivial, "macro-F1": utility.macro_f1}
    known = [f"{name} {getattr(each, split):.1f}" for name, each in others.items() if each]
    return f"{value:.1f} ({', '.join(known)})" if known else f"{value:.1f}"


def is_trivial(utility: Utility) -> bool:
    """Whether one answer for every record, or the base model, does as well on each split that was scored."""
    scored = [split for split in ("dev", "test") if getattr(utility, split) is not None]
    return bool(scored) and all(
        utility.merit(getattr(utility, split)) <= utility.merit(getattr(utility.trivial, split, None))
        for split in scored
    )


def cost(results: Results) -> str:
    utility, undefended = results.utility, results.baseline
    listed = [
        *(each.defenses for each in results.clients),
        *(each.update.defenses for each in results.attacks),
    ]
    defenses = ", ".join(dict.fromkeys(name for names in listed for name in names))
    if utility.test is None:
        known = f"Defenses: {defenses}" if defenses else "No defense is known to have run"
        return f"{known}. Accuracy was not measured."
    reached = f"{metric_name(utility)} on held-out text is {beside_baseline(utility)}"
    if is_trivial(utility) and (not undefended or is_trivial(undefended)):
        return (
            f"{no_gain(utility)}: its {reached}. So this run says what leaks, and not what a defense costs."
        )
    if not defenses:
        return f"No defense ran. The model's {reached}."
    if not undefended or undefended.test is None:
        return (
            f"Under {defenses}, the model's {reached}. What that cost was not measured: `baseline: true` also"
            " trains without them."
        )
    is_cost = utility.merit(undefended.test) >= utility.merit(utility.test)
    return (
        f"Under {defenses}, the model's {reached}, and {beside_baseline(undefended)} without them:"
        f" {'a cost' if is_cost else 'a gain'} of {abs(undefended.test - utility.test):.1f} points, from"
        " one run of each."
    )
