"""The time and the peak memory of a run's training, beside the estimate that it starts with.

python -m benchmarks.runtimes [CONFIG.yaml] [--set KEY=VALUE]...
"""

import argparse

from benchmarks.federation import run
from fedsim.config.loading import load_config
from fedsim.config.overrides import parse_assignments
from fedsim.planning.launch import Launch
from fedsim.planning.needs import memory_needed
from fedsim.planning.run import plan_run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?")
    parser.add_argument("--set", action="append", default=[])
    args, launch = parser.parse_args(), Launch()
    config = load_config(args.config, [("attacks", []), ("split", [1, 0, 0]), *parse_assignments(args.set)])
    plan = plan_run(config, launch)
    ends, peaks = run(plan, launch)
    print("Rounds ended after", *(f"{end:.1f}" for end in ends), "s")
    print("Peak memory by round, GB:", *(f"{peak:.2f}" for peak in peaks))
    print(f"Estimated: {memory_needed(plan.server, plan.footprint, config, launch.backend) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
