"""Small helpers for writing generated files."""

from collections.abc import Iterable
from pathlib import Path

NOTICE = "Generated from api/ by gen/. Do not edit."


def function(signature: str, body: Iterable[str]) -> str:
    return "\n".join([signature, "{", *(f"    {line}" for line in body), "}", ""])


def includes(*names: str) -> list[str]:
    return [*(f'#include "{name}"' for name in names), ""]


def write_source(path: Path, lines: Iterable[str]) -> None:
    guard = ["#pragma once"] if path.suffix == ".h" else []
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([f"// {NOTICE}", *guard, *lines, ""]))
