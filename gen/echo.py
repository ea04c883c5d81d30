"""Generates the echo driver and its caller. tests/echo/README.md says how they work."""

import argparse
import sys
from pathlib import Path

from gen import cuda_api, echo_caller, echo_driver, echo_plan
from gen.description import DescriptionError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="cc", help="the C compiler, used to preprocess")
    parser.add_argument("--include", type=Path, required=True, help="the folder of cuda.h")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    root = Path(__file__).resolve().parent.parent
    try:
        cuda = cuda_api.load(root, args.compiler, args.include)
        plans = echo_plan.load(cuda, root / "tests/echo/calls.txt")
    except DescriptionError as error:
        sys.exit(str(error))
    for part in (echo_driver, echo_caller):
        part.write(cuda, plans, args.output)


if __name__ == "__main__":
    main()
