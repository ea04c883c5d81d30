"""Generates the driver API's marshalling code and its coverage page."""

import argparse
import sys
from pathlib import Path

from gen import coverage, cuda_api, cuda_client, cuda_shared, cuda_worker
from gen.description import DescriptionError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compiler", default="cc", help="the C compiler, used to preprocess")
    parser.add_argument("--include", type=Path, required=True, help="the folder of cuda.h")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    try:
        cuda = cuda_api.load(Path(__file__).resolve().parent.parent, args.compiler, args.include)
        for part in (cuda_shared, cuda_client, cuda_worker):
            part.write(cuda, args.output)
    except DescriptionError as error:
        sys.exit(str(error))
    (args.output / "coverage.md").write_text(coverage.page(cuda))


if __name__ == "__main__":
    main()
