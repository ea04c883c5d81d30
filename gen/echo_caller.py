"""The caller's trials: one function for each call, which makes it with seeded arguments."""

import re
from pathlib import Path

from gen.cuda_api import CudaApi, prototype_of
from gen.description import Crossing
from gen.echo_plan import UNSEEN, Plan, served_symbols
from gen.echo_values import dependencies_first, kept_size_of, size_of
from gen.text import function, includes, write_source

# Values that the client looks at, and that must therefore be plausible.
TYPED_SEEDS = {
    "CUdevice": "seed_device()",
    "CUdeviceptr": "seed_address()",
    "CUfunction": "seed_function()",
    "CUkernel": "(CUkernel)seed_function()",
    "CUstream": "seed_stream()",
    "size_t": "seed_size()",
}


def counters_of(crossings: list[Crossing]) -> set[str]:
    """The words of every length, among which are the parameters that give lengths."""
    return {word for c in crossings if c.kind != "keep" for word in re.findall(r"\w+", c.count)}


def pointers_of(crossings: list[Crossing]) -> list[str]:
    return [c.parameter.name for c in crossings if c.kind not in ("address", UNSEEN)]


def seed(crossing: Crossing, is_counter: bool) -> list[str]:
    name, kind = crossing.parameter.name, crossing.kind
    if kind == UNSEEN:
        return []
    if kind == "address":
        typed = "seed_count()" if is_counter else TYPED_SEEDS.get(crossing.parameter.type)
        return [f"{name} = {typed};" if typed else f"SEED({name});"]
    if kind == "string":
        return [f"{name} = seed_string();"]
    if crossing.codec:
        return [f"{name} = make_{crossing.codec}({crossing.arguments});"]
    size = f"sizeof *{name}" if kind == "keep" else size_of(crossing)
    return [f'{name} = new_buffer("{name}", {size});', *[f"*{name} = seed_count();"] * is_counter]


def show_kept(crossing: Crossing) -> str:
    name, count = crossing.parameter.name, crossing.count
    if not count:
        return f"show_name({name});"
    size = kept_size_of(crossing, f"({count[1:]} ? {count} : 1)")
    return f'show_kept("{name}", {name}, {size});'


def trial(plan: Plan, crossings: list[Crossing]) -> str:
    prototype = prototype_of(plan.call)
    counters = counters_of(crossings)
    body = [f"__typeof__({prototype.name}) *const entry_point = entry_address;"]
    body += [f"{c.parameter.declaration} = {{0}};" for c in crossings]
    counters_first = sorted(crossings, key=lambda c: c.parameter.name not in counters)
    for crossing in dependencies_first(counters_first):
        name = crossing.parameter.name
        body += seed(crossing, name in counters)
        if name in plan.values:
            body.append(f"{name} = {plan.values[name]};")
    for index, name in enumerate(pointers_of(crossings)):
        body += [f"if (trial.omitted == {index})", f"    {name} = NULL;"]
    shows = [show_kept(c) for c in crossings if c.kind == "keep"]
    shows += [f"{plan.settings['show']};"] if "show" in plan.settings else []
    body += ["trial_arm();", f"const CUresult outcome = entry_point({prototype.arguments});"]
    body += [line for show in shows for line in ("if (!outcome)", f"    {show}")]
    return function(
        f"static void try_{prototype.name}(void *entry_address)", [*body, "trial_finish(outcome);"]
    )


def subject(symbol: str, plan: Plan, crossings: list[Crossing]) -> str:
    call = plan.call
    pointers = pointers_of(crossings)
    optional = [name for name in plan.settings.get("optional", "").split(",") if name]
    traits = {
        "SUBJECT_HAND_WRITTEN": {"client", "worker", "raw"} & call.options.keys(),
        "SUBJECT_REMEMBERED": "remember" in call.options,
        "SUBJECT_LOCAL": "local" in plan.flags,
        "SUBJECT_QUIET": "quiet" in plan.flags,
        "SUBJECT_VARIED": any(c.codec for c in crossings) or plan.values,
    }
    fields = [
        f'"{symbol}"',
        f'"{call.area}"',
        f'"{plan.settings.get("reaches", call.name)}"',
        symbol,
        f"try_{call.name}",
        " | ".join(name for name, holds in traits.items() if holds) or "0",
        str(len(pointers)),
        str(sum(1 << pointers.index(name) for name in optional)),
    ]
    return f"    {{{', '.join(fields)}}},"


def write(cuda: CudaApi, plans: dict[str, Plan], folder: Path) -> None:
    tried = {name: plan for name, plan in plans.items() if plan.is_tried}
    behind = {symbol: cuda.call_behind(symbol).name for symbol in served_symbols(cuda)}
    write_source(
        folder / "echo_caller.c",
        [
            *includes("caller/makers.h", "caller/subjects.h"),
            *(trial(plan, plan.crossings or []) for plan in tried.values()),
            "const struct subject subjects[] = {",
            *(
                subject(symbol, tried[name], tried[name].crossings or [])
                for symbol, name in behind.items()
                if name in tried
            ),
            "    {0},",
            "};",
        ],
    )
