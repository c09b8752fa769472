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

import batches
import cores
import fitting
import hard
import inference
import landscapes
import regression
import report
import sampling

_MODULES = (batches, cores, inference, landscapes, regression, hard, sampling, fitting)
CASES = {case.__name__: case for module in _MODULES for case in module.CASES}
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
    if options.manual and options.tiny:
        parser.error("the manual takes only full sizes")

    # This process stays off the accelerator, which its children need.
    device = subprocess.check_output([sys.executable, "-c", _DEVICE], text=True).strip()
    machine = f"{device}, Python {platform.python_version()}, {os.cpu_count()} cores"
    record, failed = {"machine": machine, "tiny": options.tiny, "cases": {}}, []
    if options.cases and options.out.exists():  # the other cases are kept, if they are alike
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
        if absent := [name for name in CASES if name not in record["cases"]]:
            sys.exit(f"The manual needs every case. Run these too: {' '.join(absent)}")
        lines = [row["line"] for name in CASES for row in record["cases"][name]["rows"]]
        report.into_manual(Path(__file__).parents[1] / "docs" / "benchmarks.md", machine, lines)


def _shown(row, tiny):
    row.goal = "" if tiny else row.goal
    print(row.line(), flush=True)
    return row.record()


if __name__ == "__main__":
    main()
