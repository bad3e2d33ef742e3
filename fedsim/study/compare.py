"""`fedsim compare`: a study of one defense beside the shipped ones, at equal utility."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fedsim.attack.defense_contract import check_defense
from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.config.schema import Config, PluginEntry
from fedsim.defense.base import Defense
from fedsim.defense.loading import load_defense
from fedsim.models.hub import hub_access
from fedsim.store.evidence import ALL_METRICS, MEMBERSHIP_METRICS
from fedsim.study.grid import cells_of, stack_name
from fedsim.study.lines import UNDERSTATING, UTILITY, Finished, Line
from fedsim.study.loading import LoadedStudy, load_study, studies_folder, undefended
from fedsim.study.running import run_study
from fedsim.study.schema import Study
from fedsim.study.summary import Summary, summarise

# Of the undefended model's lead over the trivial baseline.
_SHARES_KEPT = (0.9, 0.5)
_STRONGEST = " Each score is that of the strongest attack, on one round or on the whole training."


def load_comparison(
    defense: object, job: Config | None, assignments: Sequence[tuple[str, object]], command: str
) -> LoadedStudy:
    """`defense` is as a config lists it. It comes last among the study's."""
    own: list[tuple[str, object]] = []
    if job:
        settings = {**undefended(job), "observers": ["server"], "control": False}
        settings |= {"baseline": False, "privacy_ledger": None}
        # Every setting needs every score, even where its verdict is settled.
        settings["attacks"] = [{**entry, "when": "always"} for entry in settings["attacks"]]
        own = [("config", settings), ("reductions", "")]
    file = studies_folder() / "compare" / "study.yaml"
    loaded = load_study(str(file), "cpu", [*own, *assignments, ("defenses", [defense])])
    return replace(loaded, command=command)


def compare(loaded: LoadedStudy, out: Path | None, resume: bool, dry_run: bool) -> None:
    stack = loaded.study.defenses[-1]
    with hub_access(next(cells_of(loaded))[0].config(loaded, 0).offline):
        for entry in stack:
            _check_contract(entry)
    run_study(loaded, out, resume, dry_run, functools.partial(_summarise, stack_name(stack)))


def _check_contract(entry: PluginEntry) -> None:
    if not isinstance(defense := load_defense(entry), Defense):
        terminal.warn(f"{entry.name} is a plain Flower mod. It has no contract, and no attack adapts to it.")
        return
    try:
        check_defense(defense)
    except AssertionError as error:
        raise InputError(str(error)) from error
    terminal.say(f"{type(defense).__name__} keeps the contract.")
    if not defense.strength:
        terminal.warn(f"{type(defense).__name__} names no `strength`, so only this setting of it is run.")


def _summarise(name: str, study: Study, finished: Sequence[Finished]) -> Summary:
    study = study.model_copy(update={"at_utility": study.at_utility or _utilities(name, finished)})
    summary = summarise(study, finished, by_attack=False)
    answer = "\n".join([*_rankings(name, study, summary), summary.answer])
    return replace(summary, answer=answer, caption=summary.caption + _STRONGEST)


def _utilities(name: str, finished: Sequence[Finished]) -> tuple[float, ...]:
    """Where to compare. A defense with one setting has only its own utility."""
    plain = next((Line({}, each) for each in finished if not each.cell.defenses), None)
    if not plain or not (full := plain.score(UTILITY)):
        return ()
    for each in finished:
        if each.cell.labels["defense"] == name and "strength" not in each.cell.labels:
            return tuple(round(own.mean, 1) for own in [Line({}, each).score(UTILITY)] if own)
    trivial = floor.mean if (floor := plain.score(UTILITY, chance=True)) else 0.0
    return tuple(
        round(trivial + share * (full.mean - trivial), 1) for share in _SHARES_KEPT if full.mean > trivial
    )


def _rankings(name: str, study: Study, summary: Summary) -> Iterator[str]:
    """By the study's first score of text, and its first of membership. A defense may hide only one."""
    if not study.at_utility:
        yield "There is no utility to compare at: the model learnt nothing, or has no test split."
    firsts = {each in MEMBERSHIP_METRICS: each for each in reversed(study.metrics)}
    for utility in study.at_utility:
        rows = {
            str(row["defense"]): row
            for row in summary.figures
            if row.get("strength") == f"for utility {utility:g}"
            or (row["defense"], row.get("strength") or "") == (name, "")
        }
        if name not in rows or len(rows) < 2:
            yield f"The sweeps do not reach a utility of {utility:g}. Widen them with `ranges`."
            continue
        for _, metric in sorted(firsts.items()):
            yield f"{ALL_METRICS[metric]} at a utility of {utility:g}: {_ranking(name, rows, metric)}"


def _ranking(name: str, rows: Mapping[str, Mapping[str, str | float | None]], metric: str) -> str:
    scores = {each: float(score) for each, row in rows.items() if (score := row.get(metric)) is not None}
    if name not in scores or len(scores) < 2:
        return "no attack gave this score for both sides."
    digits = 2 if metric in MEMBERSHIP_METRICS else 1
    listed = ", ".join(f"{each} {scores[each]:.{digits}f}" for each in sorted(scores, key=scores.__getitem__))
    # A score below chance shows no more than one at chance.
    leads = {each: max(0, scores[each] - float(rows[each].get(f"{metric}_chance") or 0)) for each in scores}
    rival = min(scores.keys() - {name}, key=lambda each: (leads[each], scores[each], each))
    margins = [rows[each][f"{metric}_margin"] for each in (name, rival)]
    lower, higher = sorted((name, rival), key=leads.__getitem__)
    if None in margins or leads[higher] - leads[lower] <= sum(float(each or 0) for each in margins):
        return f"{listed}. The intervals do not tell {name} from {rival}."
    if caveats := _caveats(rows[lower]) - _caveats(rows[higher]):
        return f"{listed}. The lower score of {lower} decides nothing: {', '.join(sorted(caveats))}."
    return f"{listed}. {name} gives away {'more' if higher == name else 'less'} than {rival}."


def _caveats(row: Mapping[str, object]) -> set[str]:
    return set(str(row.get("remarks")).split("; ")) & UNDERSTATING.keys()
