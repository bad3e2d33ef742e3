"""A warm round and the peak of memory under each runtime, side by side, beside the estimate that a run gives.

python -m benchmarks.runtimes [ROW]... [--set KEY=VALUE]...
"""

import argparse
from typing import Any

from benchmarks.federation import run
from fedsim.config.loading import load_config
from fedsim.config.overrides import parse_assignments
from fedsim.planning.launch import Launch
from fedsim.planning.needs import memory_needed
from fedsim.planning.run import plan_run

ROWS: dict[str, tuple[dict[str, Any], Launch]] = {
    "simulation": ({}, Launch()),
    "processes": ({"runtime": "processes"}, Launch()),
    "bare-processes": ({"runtime": "processes"}, Launch("benchmarks.bare_flower")),
    "secure": ({"defenses": ["secure_aggregation"], "rounds": 1}, Launch()),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    for name in args.rows or ROWS:
        settings, launch = ROWS[name]
        config = load_config(
            {"attacks": [], "split": [1, 0, 0], "private_seed": 0, **settings}, parse_assignments(args.set)
        )
        plan = plan_run(config, launch)
        ends, peaks = run(plan, launch)
        last = ends[-1] - (ends[-2] if len(ends) > 1 else 0)
        estimate = memory_needed(plan.server, plan.footprint, config, launch.backend) / 1e9
        print(
            f"{name}: {ends[-1]:.0f} s, the last round {last:.1f} s. Peaks by round",
            *(f"{peak:.2f}" for peak in peaks),
            f"GB, and {estimate:.1f} estimated.",
            flush=True,
        )


if __name__ == "__main__":
    main()
