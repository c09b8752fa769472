"""Run the benchmark suite, which docs/benchmarks.md describes.

Each case is a function that yields rows of results, and whose argument `tiny` selects small sizes.
A contender that gives a wrong answer fails the run.
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import traceback
from datetime import date
from pathlib import Path

import batches
import cores
import fitting
import hard
import inference
import landscapes
import regression
import report
import sampling

_SECTIONS = {
    "Batches and first calls": batches.CASES + cores.CASES,
    "Single models": inference.CASES + landscapes.CASES + regression.CASES,
    "Exact sums and cuts": hard.CASES,
    "Sampling and learning": sampling.CASES,
    "Fitting": fitting.CASES,
}
CASES = {case.__name__: case for cases in _SECTIONS.values() for case in cases}
_DEVICE = "import jax; print(f'{jax.devices()[0].device_kind}, jax {jax.__version__}')"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"from {', '.join(CASES)}; all by default")
    parser.add_argument("--tiny", action="store_true", help="check the answers at small sizes")
    parser.add_argument("--manual", action="store_true", help="write the tables into the manual")
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks.json"))
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    if options.manual and (options.tiny or options.cases):
        parser.error("the manual's tables come from one run of all cases at full size")

    # This process stays off the accelerator, which its children need.
    device = subprocess.check_output([sys.executable, "-c", _DEVICE], text=True).strip()
    machine = f"{device}, Python {platform.python_version()}, {os.cpu_count()} cores"
    record, failed = {"machine": machine, "tiny": options.tiny, "cases": {}}, []
    if options.cases and options.out.exists():  # keep the other cases from a run of this setup
        earlier = json.loads(options.out.read_text())
        record = earlier if earlier | {"cases": {}} == record else record
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in options.cases or CASES:
        record["cases"].pop(name, None)
        try:
            rows = [_shown(row, options.tiny) for row in CASES[name](options.tiny)]
            record["cases"][name] = {"date": str(date.today()), "rows": rows}
        except (AssertionError, RuntimeError):
            traceback.print_exc()
            failed.append(name)
        options.out.write_text(json.dumps(record, indent=1))
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")
    if options.manual:
        write_manual(record)


def write_manual(record):
    sections = {
        title: [row["line"] for case in cases for row in record["cases"][case.__name__]["rows"]]
        for title, cases in _SECTIONS.items()
    }
    page = Path(__file__).parents[1] / "docs" / "benchmarks.md"
    report.into_manual(page, record["machine"], sections)


def _shown(row, tiny):
    row.goal = "" if tiny else row.goal
    print(row.line(), flush=True)
    return row.record()


if __name__ == "__main__":
    main()
