"""The plots of one run."""

from fedsim.report.approval import is_of_a_model
from fedsim.report.utility import baseline_name
from fedsim.report.wording import OBSERVER_NAMES
from fedsim.store.attack_result import SERVER, AttackResult
from fedsim.store.plots import Plot, Series
from fedsim.store.results import Results

_CLIENT_CURVES = 6


def training_curves(results: Results) -> list[Plot]:
    def curve(label: str, points: list[tuple[int, float | None]], reference: bool = False) -> Series:
        known = {number: value for number, value in points if value is not None}
        return Series(label=label, x=list(known), y=list(known.values()), reference=reference)

    history = results.utility.history
    if len(history) < 2:
        return []
    series = [
        curve(f"all clients, {part}", [(each.round, getattr(each, part)) for each in history])
        for part in ("test", "dev")
    ]
    names = list(history[0].clients)
    for name in names if 1 < len(names) <= _CLIENT_CURVES else ():
        series.append(curve(f"{name}, test", [(each.round, each.clients[name].test) for each in history]))
    if trivial := results.utility.trivial:
        series.append(
            curve(
                f"{baseline_name(results.utility)}, test",
                [(each.round, trivial.test) for each in history],
                True,
            )
        )
    if baseline := results.baseline:
        series.append(curve("undefended, test", [(each.round, each.test) for each in baseline.history], True))
    return [
        Plot(
            name="training",
            title="Training",
            x_label="Round",
            y_label=results.utility.metric or "",
            series=series,
        )
    ]


def roc_curves(results: Results) -> list[Plot]:
    """On log scales, since what matters is whom a server finds while it accuses almost nobody falsely."""
    series, control = [], ", control" if is_of_a_model(results) else ", undefended"
    for rows, ending in ((results.attacks, ""), (results.controls, control)):
        tested = sorted(
            ((_curve_name(row), row.membership) for row in rows if row.membership),
            key=lambda pair: -pair[1].auc,
        )
        best = dict(reversed(tested))
        for client in sorted(best, key=lambda name: -best[name].auc)[
            : _CLIENT_CURVES // (1 + bool(results.controls))
        ]:
            points = [(100 * alarms, 100 * found) for alarms, found in best[client].roc if found]
            series.append(Series(label=client + ending, x=[x for x, _ in points], y=[y for _, y in points]))
    if not series:
        return []
    diagonal = [min(1.0, *(float(each.x[0]) for each in series)), 100.0]
    return [
        Plot(
            name="roc",
            title="Confirming that a record was used",
            x_label="Unused records that are falsely accused, %",
            y_label="Used records that are confirmed, %",
            series=[*series, Series(label="guessing", x=diagonal, y=diagonal, reference=True)],
            log_x=True,
            log_y=True,
        )
    ]


def _curve_name(row: AttackResult) -> str:
    observer = row.update.observer
    return row.client if observer == SERVER else f"{row.client}, by {OBSERVER_NAMES[observer]}"
