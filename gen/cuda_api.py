"""The driver API: its headers and its descriptions, read together."""

import re
from dataclasses import dataclass
from pathlib import Path

from gen import description
from gen.description import Api, Call
from gen.header import Header, Prototype, preprocess
from gen.symbols import Lookup, legacy_twin, lookups

OPTIONS = (
    "client",
    "worker",
    "raw",
    "as",
    "unsupported",
    "query",
    "sync",
    "order",
    "streams",
    "passive",
    "poll",
    "defer",
    "captured",
    "remember",
    "forget",
)
PRIVATE_PREFIX = "cv"
SOURCE = '#include "protocol/private_calls.h"\n#include <cudaTypedefs.h>\n'
# These need the graphics systems' own headers to compile, and only their names matter here.
NAME_ONLY_HEADERS = [f"cuda{area}Typedefs.h" for area in ("GL", "EGL", "VDPAU", "Profiler")]


@dataclass
class CudaApi:
    api: Api
    symbols: list[str]
    lookups: list[Lookup]
    errors: list[str]

    def call_behind(self, symbol: str) -> Call:
        call = self.api.calls.get(symbol) or self.api.calls[legacy_twin(symbol)]
        return self.api.calls[call.options.get("as", call.name)]


def prototype_of(call: Call) -> Prototype:
    assert call.prototype
    return call.prototype


def check_alias(call: Call, api: Api) -> None:
    other = api.calls.get(call.options["as"])
    if not other or not other.prototype or "as" in other.options:
        raise call.error("`as` must name a call that is described in full")
    if [p.type for p in prototype_of(call).parameters] != [
        p.type for p in other.prototype.parameters
    ]:
        raise call.error(f"its parameters differ from those of {other.name}")


def load(root: Path, compiler: str, include: Path) -> CudaApi:
    header = Header(preprocess(compiler, SOURCE, [f"-I{include}", f"-I{root / 'src'}"]))
    legacy = {n: p for n, p in header.prototypes.items() if legacy_twin(n) == n}
    api = description.load(root.glob("api/cuda/*.api"), legacy, OPTIONS)
    for call in api.calls.values():
        if "as" in call.options:
            check_alias(call, api)
    exported = sorted(
        n for n in {*header.prototypes, *api.calls} if not n.startswith(PRIVATE_PREFIX)
    )
    typedefs = header.typedef_names
    for name in NAME_ONLY_HEADERS:
        typedefs += re.findall(r"\*\s*(PFN_\w+)\s*\)", (include / name).read_text())
    errors = [name for name in header.enumerators if re.match("CUDA_(SUCCESS|ERROR_)", name)]
    return CudaApi(api, exported, lookups(exported, typedefs), errors)
