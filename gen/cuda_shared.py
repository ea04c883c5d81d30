"""What client, worker and simulator share: call numbers and traits, and symbol lookup."""

from pathlib import Path

from gen.cuda_api import CudaApi
from gen.description import Call
from gen.text import includes, write_source

SCOPES = ("device", "context", "limits", "function", "stream", "memory", "pools", "graph", "nodes")


def check_deferrable(call: Call) -> None:
    if call.options.get("order", "stream") != "stream":
        raise call.error("a call with `defer` has `order=stream`")
    for crossing in call.crossings:
        name = crossing.parameter.name
        is_output = crossing.kind in ("out", "inout", "keep", "codec2")
        if is_output and name not in call.options["defer"]:
            raise call.error(f"`defer` would lose the output `{name}`, unless it tests for it")


def order_of(call: Call) -> str:
    if "defer" in call.options:
        check_deferrable(call)
        return "stream"
    # An attribute of a function may be set by a deferred call of another thread.
    independent = call.options.get("remember", "function") != "function"
    order = call.options.get("order", "none" if independent else "all")
    if order not in ("all", "stream", "none"):
        raise call.error("`order` is all, stream or none")
    return order


def scope_of(call: Call, option: str) -> str:
    scope = call.options.get(option, "none")
    if option in call.options and scope not in SCOPES:
        raise call.error(f"`{option}` is one of {', '.join(SCOPES)}")
    return f"SCOPE_{scope.upper()}"


def traits(call: Call) -> str:
    asks = "query" in call.options or "remember" in call.options
    effect = "QUERY" if asks else "SYNC" if "sync" in call.options else "WORK"
    fields = [f'"{call.name}"', f"EFFECT_{effect}", f"ORDER_{order_of(call).upper()}"]
    fields += [scope_of(call, "remember"), scope_of(call, "forget")]
    needs = "POLL" if "poll" in call.options else "NONE" if "passive" in call.options else "NEEDED"
    fields += [f"RESIDENCY_{needs}"]
    if call.options.get("streams", "any") != "any":
        raise call.error("`streams` can only be any")
    fields += ["true" if word in call.options else "false" for word in ("streams", "captured")]
    return f"    [CALL_{call.name}] = {{{', '.join(fields)}}},"


def write(cuda: CudaApi, folder: Path) -> None:
    calls = cuda.api.numbered
    write_source(
        folder / "call_numbers.h",
        [
            "enum call_number {",
            *(f"    CALL_{c.name} = {c.number}," for c in calls),
            "    CALL_LIMIT",
            "};",
        ],
    )
    write_source(
        folder / "call_traits.c",
        [
            *includes("protocol/call_traits.h"),
            "const struct call_traits call_traits[CALL_LIMIT] = {",
            *map(traits, calls),
            "};",
        ],
    )
    index = {symbol: number for number, symbol in enumerate(cuda.symbols)}
    write_source(
        folder / "symbol_counts.h",
        [
            f"#define SYMBOL_COUNT {len(index)}",
            f"#define LOOKUP_COUNT {len(cuda.lookups)}",
            f"#define ERROR_NAME_COUNT {len(cuda.errors)}",
        ],
    )
    write_source(
        folder / "symbol_table.c",
        [
            *includes("tables/symbols.h"),
            "const char *const symbol_names[SYMBOL_COUNT] = {",
            *(f'    "{symbol}",' for symbol in cuda.symbols),
            "};",
            "const struct symbol_lookup symbol_lookups[LOOKUP_COUNT] = {",
            *(
                f'    {{"{x.base}", {int(x.per_thread)}, {x.since}, {index[x.symbol]}}},'
                for x in cuda.lookups
            ),
            "};",
            "const struct error_name error_names[ERROR_NAME_COUNT] = {",
            *(f'    {{{name}, "{name}"}},' for name in cuda.errors),
            "};",
        ],
    )
