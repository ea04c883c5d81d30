"""The command line that the generators share."""

import argparse
from pathlib import Path


def parse_arguments(description: str | None, header: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--compiler", default="cc", help="the C compiler, used to preprocess")
    parser.add_argument("--include", type=Path, required=True, help=f"the folder of {header}")
    parser.add_argument("--output", type=Path, required=True)
    return parser.parse_args()
