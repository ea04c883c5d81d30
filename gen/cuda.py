"""Generates the driver API's marshalling code and its coverage page."""

import sys
from pathlib import Path

from gen import coverage, cuda_api, cuda_client, cuda_layers, cuda_shared, cuda_worker
from gen.command import parse_arguments
from gen.description import DescriptionError


def main() -> None:
    args = parse_arguments(__doc__, "cuda.h")
    root = Path(__file__).resolve().parent.parent
    try:
        cuda = cuda_api.load(root, args.compiler, args.include)
        for part in (cuda_shared, cuda_client, cuda_worker):
            part.write(cuda, args.output)
        cuda_layers.write(cuda, root, args.output)
    except DescriptionError as error:
        sys.exit(str(error))
    (args.output / "coverage.md").write_text(coverage.page(cuda))


if __name__ == "__main__":
    main()
