"""The benchmark suite: see docs/benchmarks.md. A contender with a wrong answer fails the run."""

import argparse
import json
import os
import platform
import subprocess
import sys
import traceback
from datetime import date
from pathlib import Path

import fitting
import inference
import report
import sampling

CASES = {case.__name__: case for module in (inference, sampling, fitting) for case in module.CASES}
_DEVICE = "import jax; print(f'{jax.devices()[0].device_kind}, jax {jax.__version__}')"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"from {', '.join(CASES)}; all by default")
    parser.add_argument("--tiny", action="store_true", help="check the answers at small sizes")
    parser.add_argument("--manual", action="store_true", help="put the table in the manual")
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    if options.manual and (options.tiny or options.cases):
        parser.error("the manual takes only a whole run at full size")

    # This process stays off the accelerator, which its children need.
    device = subprocess.check_output([sys.executable, "-c", _DEVICE], text=True).strip()
    machine = f"{device}, Python {platform.python_version()}, {os.cpu_count()} cores"
    rows, failed = [], []
    for name in options.cases or CASES:
        try:
            for row in CASES[name](options.tiny):
                row.goal = "" if options.tiny else row.goal
                print(row.line(), flush=True)
                rows.append(row)
        except (AssertionError, RuntimeError):
            traceback.print_exc()
            failed.append(name)
    records = {"machine": machine, "date": str(date.today()), "tiny": options.tiny}
    records |= {"failed": failed, "rows": [row.record() for row in rows]}
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(records, indent=1))
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")
    if options.manual:
        page = Path(__file__).parents[1] / "docs" / "benchmarks.md"
        report.into_manual(page, f"\nMeasured on: {machine}.\n\n{report.table(rows)}\n")


if __name__ == "__main__":
    main()
