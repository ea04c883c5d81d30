"""The C statements that carry a call's parameters, for both ends.

The client's statements use `call.message` and `call.reply`; the worker's use `request`. Both use
`outcome`, which is zero on success.
"""

from gen.description import Call, Crossing
from gen.header import Shape

BUFFERS = ("in", "out", "inout")


def in_wire_order(call: Call) -> list[Crossing]:
    """Whatever a length or a codec may depend on comes first."""

    def rank(crossing: Crossing) -> int:
        if crossing.kind == "address":
            return 0
        return 3 if crossing.codec else 2 if crossing.count else 1

    return sorted(call.crossings, key=rank)


def count_of(crossing: Crossing) -> str:
    if crossing.count.startswith("*"):
        return f"({crossing.count[1:]} ? {crossing.count} : 0)"
    return crossing.count


def size_declaration(crossing: Crossing) -> str:
    name = crossing.parameter.name
    size = "1" if crossing.parameter.shape is Shape.BYTES else f"sizeof *{name}"
    if crossing.count:
        size = f"mul_sat((uint64_t)({count_of(crossing)}), {size})"
    return f"const size_t {name}_bytes = {size};"


def with_arguments(crossing: Crossing, *first: str) -> str:
    return ", ".join([*first, *filter(None, crossing.arguments.split(","))])


def client_puts(call: Call) -> list[str]:
    lines = []
    for crossing in in_wire_order(call):
        name, kind = crossing.parameter.name, crossing.kind
        if kind == "address":
            lines.append(f"put_value(&call.message, &{name}, sizeof {name});")
        elif kind == "string":
            lines.append(f"put_string(&call.message, {name});")
        elif kind in BUFFERS:
            put = "put_room" if kind == "out" else "put_blob"
            lines += [size_declaration(crossing), f"{put}(&call.message, {name}, {name}_bytes);"]
        elif kind == "keep":
            lines.append(f"put_room(&call.message, {name}, sizeof *{name});")
        else:
            lines.append(f"put_{crossing.codec}({with_arguments(crossing, '&call', name)});")
    return lines


def client_takes(call: Call) -> list[str]:
    lines = []
    for slot, crossing in enumerate(in_wire_order(call)):
        name, kind = crossing.parameter.name, crossing.kind
        if kind in ("out", "inout"):
            lines.append(f"take_output(&call.reply, {name}, {name}_bytes);")
        elif kind == "keep":
            owner = f"(uintptr_t){crossing.arguments}"
            lines += [
                f"if (!outcome && {name})",
                f"    *{name} = take_returned(&call, {owner}, {slot});",
            ]
        elif kind == "codec2":
            lines.append(f"got_{crossing.codec}({with_arguments(crossing, '&call', name)});")
    return lines


def worker_takes(call: Call) -> list[str]:
    lines = []
    for crossing in in_wire_order(call):
        name, kind = crossing.parameter.name, crossing.kind
        declared = crossing.parameter.declaration
        if kind == "address":
            lines += [f"{declared};", f"take_value(&request->in, &{name}, sizeof {name});"]
        elif kind == "string":
            lines.append(f"{declared} = take_string(&request->in);")
        elif kind in BUFFERS:
            take = {
                "in": "take_blob(&request->in",
                "out": "take_room(request",
                "inout": "take_aligned_blob(request",
            }[kind]
            lines += [
                f"{declared};",
                size_declaration(crossing),
                f"{name} = {take}, {name}_bytes);",
            ]
        elif kind == "keep":
            lines.append(f"{declared} = take_room(request, sizeof *{name});")
        else:
            arguments = with_arguments(crossing, "request")
            lines.append(f"{declared} = take_{crossing.codec}({arguments});")
    return lines


def worker_puts(call: Call) -> list[str]:
    lines = []
    for crossing in in_wire_order(call):
        name, kind = crossing.parameter.name, crossing.kind
        if kind in ("out", "inout"):
            source = f"outcome ? NULL : {name}" if kind == "out" else name
            lines.append(f"put_blob(&request->reply, {source}, {name}_bytes);")
        elif kind == "keep":
            put = f"put_string(&request->reply, *{name});"
            if crossing.count:
                unit = "1" if "void" in crossing.parameter.target else f"sizeof **{name}"
                put = f"put_blob(&request->reply, *{name}, mul_sat({count_of(crossing)}, {unit}));"
            lines += [f"if (!outcome && {name})", f"    {put}"]
        elif kind == "codec2":
            arguments = with_arguments(crossing, "request", "outcome", name)
            lines.append(f"give_{crossing.codec}({arguments});")
    return lines
