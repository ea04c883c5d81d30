"""Generates the echo driver and its caller. tests/echo/README.md says how they work."""

import sys
from pathlib import Path

from gen import cuda_api, echo_caller, echo_driver, echo_plan
from gen.command import parse_arguments
from gen.description import DescriptionError


def main() -> None:
    args = parse_arguments(__doc__, "cuda.h")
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
