"""Measures Regard on every device here, and rewrites the docs' tables and plots from the results."""

import argparse
import re
import sys
from pathlib import Path

from bench.records import STORED


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "step",
        nargs="?",
        choices=("list", "measure", "render"),
        help="name the cases, only measure them, or only render what is stored",
    )
    parser.add_argument(
        "--device", choices=("gpu", "serving", "cpu"), help="by default all that can run; serving needs a GPU"
    )
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="REGEX", help="the cases in whose names it is found"
    )
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        choices=("flash2", "flash3", "efficient", "flex"),
        help="time this peer on the GPU too, beside cuDNN; may be repeated",
    )
    parser.add_argument(
        "--results", type=Path, default=STORED, metavar="FOLDER", help="of a JSON file for each device"
    )
    return parser.parse_args()


def measure(arguments: argparse.Namespace) -> bool:
    from bench.measure import suite

    devices = [arguments.device] if arguments.device else suite.devices_here()
    chosen = {device: suite.select(device, arguments.only, arguments.peer) for device in devices}
    if not any(chosen.values()):
        sys.exit(f"No case matches '{arguments.only.pattern}'. `python -m bench list` names them.")
    if arguments.step == "list":
        print(*(f"{device}  {name}" for device, cases in chosen.items() for name in cases), sep="\n")
        return True
    if not set(devices) <= set(suite.devices_here()):
        sys.exit("PyTorch finds no GPU.")
    failures = sum(suite.run(device, cases, arguments.results) for device, cases in chosen.items() if cases)
    return failures == 0


def render(folder: Path) -> None:
    from bench.render import pages, plots

    for path in (*plots.draw_all(folder), *pages.rewrite_all(folder)):
        print("wrote", path)


def main() -> int:
    arguments = parse_arguments()
    passed = arguments.step == "render" or measure(arguments)
    if arguments.step in (None, "render"):
        render(arguments.results)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
