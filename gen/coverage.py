"""The page of the manual that says what happens to each driver call."""

import textwrap
from collections import defaultdict

from gen.cuda_api import PRIVATE_PREFIX, CudaApi
from gen.symbols import split
from gen.text import NOTICE


def name_list(names: set[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def page(cuda: CudaApi) -> str:
    refused: dict[str, set[str]] = defaultdict(set)
    served: dict[str, set[str]] = defaultdict(set)
    for call in cuda.api.calls.values():
        if reason := call.options.get("unsupported"):
            refused[cuda.api.reasons[reason]].add(call.name)
        elif not call.name.startswith(PRIVATE_PREFIX):
            served[call.area].add(split(call.name)[0])
    supported = sum("unsupported" not in cuda.call_behind(s).options for s in cuda.symbols)
    blocks = [
        f"<!-- {NOTICE} -->\n# Driver API coverage",
        f"The client exports {len(cuda.symbols)} symbols and serves {supported} of them.\n"
        "[Compatibility](compatibility.md) lists the arguments that a served call may refuse.",
        "## Not supported",
        "Each of these returns `CUDA_ERROR_NOT_SUPPORTED` and logs its name once.",
    ]
    for reason, names in sorted(refused.items()):
        blocks.append(f"**{reason[0].upper()}{reason[1:]}.**\n{name_list(names)}")
    blocks += ["## Served", "With every version and per-thread variant not named above."]
    for area, names in sorted(served.items()):
        blocks.append(f"**{area.replace('_', ' ').capitalize()}.**\n{name_list(names)}")
    return "\n\n".join(blocks) + "\n"
