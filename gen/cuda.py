"""Generates the driver API's marshalling code and its coverage page."""

import sys
from pathlib import Path

from gen import coverage, cuda_api, cuda_client, cuda_shared, cuda_worker
from gen.command import parse_arguments
from gen.description import DescriptionError


def main() -> None:
    args = parse_arguments(__doc__, "cuda.h")
    try:
        cuda = cuda_api.load(Path(__file__).resolve().parent.parent, args.compiler, args.include)
        for part in (cuda_shared, cuda_client, cuda_worker):
            part.write(cuda, args.output)
    except DescriptionError as error:
        sys.exit(str(error))
    (args.output / "coverage.md").write_text(coverage.page(cuda))


if __name__ == "__main__":
    main()
