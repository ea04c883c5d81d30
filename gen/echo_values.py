"""C expressions that the echo driver and its caller share.

They are written apart from gen/marshal.py, so that a mistake there is not repeated here.
"""

from gen.description import Crossing
from gen.header import Shape


def size_of(crossing: Crossing) -> str:
    name = crossing.parameter.name
    element = "1" if crossing.parameter.shape is Shape.BYTES else f"sizeof *{name}"
    count = crossing.count or "1"
    if count.startswith("*"):
        count = f"{count[1:]} ? {count} : 0"
    return f"(size_t)({count}) * {element}"


def kept_size_of(crossing: Crossing, count: str) -> str:
    name = crossing.parameter.name
    return count if "void" in crossing.parameter.target else f"{count} * sizeof **{name}"


def dependencies_first(crossings: list[Crossing]) -> list[Crossing]:
    return sorted(crossings, key=lambda c: (bool(c.codec), bool(c.count), c.kind != "address"))
