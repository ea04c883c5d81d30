"""The echo driver: it notes each argument, and answers with a function of what it noted."""

from pathlib import Path

from gen.cuda_api import CudaApi, prototype_of
from gen.description import Crossing
from gen.echo_plan import UNSEEN, Plan, served_symbols, variant_of
from gen.echo_values import dependencies_first, kept_size_of, size_of
from gen.text import function, includes, write_source

# The client keeps records of allocations, so their places and sizes must make sense.
TYPED_ANSWERS = {"CUdeviceptr": "answer_address", "size_t": "answer_size"}


def notes(crossing: Crossing) -> list[str]:
    name, kind = crossing.parameter.name, crossing.kind
    if kind == UNSEEN:
        return []
    if kind == "address":
        return [f"NOTE({name});"]
    if kind == "string":
        return [f'note_string("{name}", {name});']
    if crossing.codec:
        return [f"see_{crossing.codec}({', '.join(filter(None, [name, crossing.arguments]))});"]
    if kind in ("keep", "out"):
        return [f'note_room("{name}", {name});']
    size = f"const size_t {name}_bytes = {size_of(crossing)};"
    note = "note_bytes" if kind == "in" else "note_contents"
    return [size, f'{note}("{name}", {name}, {name}_bytes);']


def answers(crossing: Crossing, kept_counts: set[str]) -> list[str]:
    name, kind = crossing.parameter.name, crossing.kind
    if f"*{name}" in kept_counts:
        return [f"answer_count({name});"]
    if kind == "keep" and crossing.count:
        size = kept_size_of(crossing, "kept_count()")
        return [f'answer_kept("{name}", {name}, {size});']
    if kind == "keep":
        return [f"answer_name({name});"]
    if kind == "inout":
        return [f'answer_in_part("{name}", {name}, {name}_bytes);']
    if kind != "out":
        return []
    if crossing.parameter.target in TYPED_ANSWERS and not crossing.count:
        return [f'{TYPED_ANSWERS[crossing.parameter.target]}("{name}", {name});']
    return [f'answer("{name}", {name}, {size_of(crossing)});']


def definitions(plan: Plan, crossings: list[Crossing]) -> list[str]:
    prototype = prototype_of(plan.call)
    name = prototype.name
    kept_counts = {c.count for c in crossings if c.kind == "keep"}
    body = [
        f'call_begin("{name}");',
        *(line for c in dependencies_first(crossings) for line in notes(c)),
        *(line for c in crossings for line in answers(c, kept_counts)),
        "return call_end();",
    ]
    forward = [f"return echo_{name}({prototype.arguments});"]
    return [
        function(prototype.signature(f"echo_{name}"), body),
        function(f"__attribute__((weak)) {prototype.signature(name)}", forward),
    ]


def write(cuda: CudaApi, plans: dict[str, Plan], folder: Path) -> None:
    code = includes("driver/codecs.h", "echo_driver.h")
    declared = includes("protocol/cuda_api.h")
    for name, plan in plans.items():
        if plan.crossings is not None and "reaches" not in plan.settings:
            declared.append(prototype_of(plan.call).signature(f"echo_{name}") + ";")
            code += definitions(plan, plan.crossings)
    for symbol in served_symbols(cuda):
        call = cuda.call_behind(symbol)
        if symbol != call.name and plans[call.name].crossings is not None:
            prototype = prototype_of(call)
            body = [
                f'call_variant = "{variant_of(symbol)}";',
                f"const CUresult outcome = {call.name}({prototype.arguments});",
                'call_variant = "";',
                "return outcome;",
            ]
            code.append(function(prototype.signature(symbol), body))
    write_source(folder / "echo_driver.h", declared)
    write_source(folder / "echo_driver.c", code)
