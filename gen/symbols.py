"""The driver's exported symbols, and the versions by which cuGetProcAddress finds them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from gen.description import DescriptionError

SYMBOL = re.compile(r"(?P<base>\w+?)(?:_v(?P<version>\d+))?(?P<per_thread>_ptds|_ptsz)?")


@dataclass(frozen=True, order=True)
class Lookup:
    base: str
    per_thread: bool
    since: int
    symbol: str


def split(name: str) -> tuple[str, bool, int]:
    match = SYMBOL.fullmatch(name)
    assert match
    return match["base"], bool(match["per_thread"]), int(match["version"] or 1)


def legacy_twin(symbol: str) -> str:
    return symbol.removesuffix("_ptds").removesuffix("_ptsz")


def lookups(symbols: Iterable[str], typedef_names: Iterable[str]) -> list[Lookup]:
    """The nth version of a symbol goes with the nth PFN_ typedef of its name."""
    releases: dict[tuple[str, bool], set[int]] = defaultdict(set)
    for name in typedef_names:
        if name.startswith("PFN_"):
            base, per_thread, since = split(name.removeprefix("PFN_"))
            releases[base, per_thread].add(since)
    versions: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for symbol in sorted(symbols, key=split):
        versions[split(symbol)[:2]].append(symbol)
    found = []
    for (base, per_thread), names in versions.items():
        since_each = sorted(releases[base, per_thread])
        if since_each and len(since_each) != len(names):
            raise DescriptionError(f"the typedefs of {base} do not match {', '.join(names)}")
        found += [Lookup(base, per_thread, *pair) for pair in zip(since_each, names, strict=False)]
    return sorted(found)
