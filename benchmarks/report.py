"""How long `fedsim report` takes over 10,000 records.

python -m benchmarks.report RUN_FOLDER

The folder's own attacks are repeated until they hold that many.
"""

import argparse
import itertools
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from fedsim.base.files import read_json, write_json
from fedsim.store.folder import RunFolder

_RECORDS = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    results = read_json(RunFolder(parser.parse_args().folder).results)
    own, rows, records = [row for row in results["attacks"] if row["records"]], [], 0
    for number, row in enumerate(itertools.cycle(own)):
        rows.append({**row, "round": number // len(own) + 1})
        if (records := records + len(row["records"])) >= _RECORDS:
            break
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        write_json(folder.results, {**results, "attacks": rows})
        start = time.perf_counter()
        subprocess.run([Path(sysconfig.get_path("scripts"), "fedsim"), "report", scratch], check=True)
        print(
            f"{records:,} records: {time.perf_counter() - start:.1f} s,"
            f" {folder.report.stat().st_size / 1e6:.0f} MB"
        )


if __name__ == "__main__":
    main()
