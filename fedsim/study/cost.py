"""What a study holds, before it starts. Its time is told once a run has been measured."""

from collections.abc import Sequence

from fedsim.planning.needs import amount, disk_needed
from fedsim.planning.run import RunPlan


def describe_cost(runs: Sequence[tuple[RunPlan, int]], keep_captures: bool) -> str:
    """`runs` has each plan with the number of times that it is run."""
    attacks, disks = 0, []
    for plan, times in runs:
        attacks += times * plan.server.captures * len(plan.attacks)
        disks += [disk_needed(plan.server, plan.footprint)] * times
    return (
        f"{len(disks)} federation{'' if len(disks) == 1 else 's'}"
        f" and {attacks} attack{'' if attacks == 1 else 's'}, with about"
        f" {amount(sum(disks) if keep_captures else max(disks))} of disk."
    )
