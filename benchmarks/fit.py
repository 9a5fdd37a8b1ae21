"""Judge the cost model against sweep.py's times, and fit its constants to them. Needs SciPy and no GPU."""

import argparse
from pathlib import Path

from jobs import read_sweep

from carver._tuning.fitting import CONSTANTS, Sweep

STIFFNESS = 0.05


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument("--only", nargs="*", choices=CONSTANTS, metavar="CONSTANT", help="with none, only judge")
    options = parser.parse_args()
    if missing := [str(path) for path in options.sweeps if not path.is_file()]:
        parser.error(f"there is no {missing[0]}; sweep.py writes it")
    sweep = Sweep([timing for path in options.sweeps for timing in read_sweep(path)])
    print(f"as carver.hints listed them at the time: {sweep.judge(as_listed=True)}")
    print(f"as the model ranks them now: {sweep.judge()}")
    if names := CONSTANTS if options.only is None else options.only:
        numbers = sweep.fit(names, STIFFNESS)
        print(f"fitted: {sweep.judge(numbers)}", *(f"{name}: float = {x:g}" for name, x in numbers.items()), sep="\n")


if __name__ == "__main__":
    main()
