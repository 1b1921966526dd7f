"""`python -m benchmarks [NAME]...` runs the benchmarks and prints them as Markdown tables."""

import contextlib
import os
import platform
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.harness import Measurement, measure_in_subprocess


def format_table_row(measurement: Measurement) -> str:
    bounds = [
        f"{sign} {bound:g}"
        for sign, bound in (("≤", measurement.at_most), ("≥", measurement.at_least))
        if bound is not None
    ]
    target = " and ".join(bounds) + ("" if measurement.meets_target else " **missed**")
    value = f"{measurement.value:,.0f}" if measurement.value >= 100 else f"{measurement.value:.3g}"
    return f"| {measurement.name} | {value} {measurement.unit} | {target} | {measurement.detail} |"


def main(selected_names: list[str]) -> int:
    directory = Path(__file__).resolve().parent
    sys.path.insert(0, str(directory.parent))
    valid_names = [
        file.stem for file in sorted(directory.glob("*.py")) if "\ndef measure(" in file.read_text()
    ]
    if set(selected_names) - set(valid_names):
        print(f"Choose from: {', '.join(valid_names)}.", file=sys.stderr)
        return 2
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    missed_count = 0
    for name in selected_names or valid_names:
        print(f"\n### {name}\n\n| Work | Measured | Target | Detail |\n|---|---|---|---|")
        with tempfile.TemporaryDirectory() as temp_directory, contextlib.chdir(temp_directory):
            for measurement in measure_in_subprocess(import_module(f"benchmarks.{name}").measure):
                print(format_table_row(measurement), flush=True)
                missed_count += not measurement.meets_target
    return int(missed_count > 0)


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
