"""The layer over the driver's functions that checks handles and host addresses."""

from dataclasses import dataclass, field
from pathlib import Path

from gen import check_rules, marshal
from gen.check_rules import Rule, Rules
from gen.cuda_api import PRIVATE_PREFIX, CudaApi, prototype_of
from gen.description import Call, Crossing
from gen.header import Parameter, Shape
from gen.text import function, includes, write_source

OUTPUT_RULES = ("in", "beside", "loose", "found", "counted", "lasting")


@dataclass
class Wrapper:
    """The statements around one call to the driver."""

    call: Call
    rules: Rules
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)

    def crossing(self, parameter: Parameter) -> Crossing:
        found = (c for c in self.call.crossings if c.parameter == parameter)
        return next(found, Crossing(parameter, "address"))

    def kind(self, parameter: Parameter) -> str:
        if parameter.target not in self.rules.errors:
            raise self.call.error(f"no `handle` rule names the type of `{parameter.declaration}`")
        return f"HANDLE_{parameter.target}"

    def require(self, parameter: Parameter, test: str) -> None:
        self.before += [
            f"if ((outcome = {test}))",
            f'    return guard_refuse(&said, "{self.call.name}", "{parameter.name}", outcome);',
        ]

    def on_success(self, statement: str, condition: str = "") -> None:
        self.after += [f"if (!outcome{condition and ' && ' + condition})", f"    {statement}"]

    def owner(self, rule: Rule) -> str:
        if not rule.arguments:
            return "NO_HANDLE"
        if rule.arguments == "context":
            return "guard_current_context()"
        for other in prototype_of(self.call).parameters:
            if other.name == rule.arguments and other.shape is Shape.VALUE:
                owner = f"HANDLE({self.kind(other)}, {other.name})"
                return f"handle_owner({owner})" if rule.kind == "beside" else owner
        raise self.call.error(f"its rules name the owner `{rule.arguments}`, which it lacks")

    def add_input(self, parameter: Parameter, rule: str = "") -> None:
        name, kind = parameter.name, self.kind(parameter)
        handle = f"HANDLE({kind}, {name})"
        if parameter.shape is not Shape.VALUE:
            count = marshal.count_of(self.crossing(parameter)) or "1"
            self.require(parameter, f"handles_admit({kind}, {name}, {count})")
            return
        self.require(parameter, f"handle_admit({handle})")
        if rule == "ends":
            self.before.append("const uint64_t moment = handles_moment();")
            self.on_success(f"handle_retire({handle}, moment);")
        elif rule == "releases":
            self.on_success(f"handle_release({handle});")

    def add_output(self, parameter: Parameter, rule: Rule) -> None:
        name, crossing = parameter.name, self.crossing(parameter)
        if parameter.shape is not Shape.POINTER:
            raise self.call.error(f"`{name}` is no output, so its rule cannot be `{rule.kind}`")
        how = rule.kind.upper() if rule.kind in ("found", "counted", "lasting") else "OWNED"
        count = marshal.count_of(crossing) or "1"
        record = (
            f"handles_record({self.kind(parameter)}, {name}, {name}_count, ROUTE_{how}, "
            f"{self.owner(rule)});"
        )
        self.before.append(f"const size_t {name}_count = {name} ? {count} : 0;")
        if crossing.kind == "inout":
            # What the driver leaves alone would be the client's own invention.
            self.before += [
                f"if ({name})",
                f"    memset({name}, 0, {name}_count * sizeof *{name});",
            ]
            self.after.append(record)
        else:
            self.on_success(record)

    def add_ruled(self, parameter: Parameter, rule: Rule) -> None:
        name = parameter.name
        arguments = ", ".join(filter(None, [name, *rule.arguments.split(",")]))
        place = f"&{name}" if parameter.shape is Shape.VALUE else name
        if rule.kind in ("ends", "releases"):
            self.add_input(parameter, rule.kind)
        elif rule.kind in OUTPUT_RULES:
            self.add_output(parameter, rule)
        elif rule.kind == "reach":
            self.require(parameter, f"admit_address((uint64_t){arguments})")
        elif rule.kind == "imports":
            self.require(parameter, f"admit_import({place}, sizeof({parameter.target}))")
        elif rule.kind == "exports":
            self.on_success(f"note_export({place}, sizeof({parameter.target}));", name)
        if rule.kind in ("admit", "both"):
            self.require(parameter, f"{name} ? admit_{rule.hook}({arguments}) : CUDA_SUCCESS")
        if rule.kind in ("note", "both"):
            self.after += [f"if ({name})", f"    note_{rule.hook}(outcome, {arguments});"]

    def add(self, parameter: Parameter) -> None:
        rule = self.rules.of_parameters.get((self.call.name, parameter.name))
        rule = rule or self.rules.of_types.get(parameter.type.replace(" ", ""))
        crossing = self.crossing(parameter).kind
        is_handle = parameter.target in self.rules.errors
        unsized = parameter.shape in (Shape.BYTES, Shape.FUNCTION) and crossing == "address"
        # Of the pointers in an output, the driver follows none.
        is_written = crossing in ("out", "keep")
        if rule:
            self.add_ruled(parameter, rule)
        elif is_handle and (parameter.shape is Shape.VALUE or crossing == "in"):
            self.add_input(parameter)
        elif (
            is_handle
            or unsized
            or parameter.holds_handles
            or (parameter.holds_pointers and not is_written)
        ):
            raise self.call.error(f"no rule says how `{parameter.declaration}` is checked")

    def source(self) -> str:
        name, prototype = self.call.name, prototype_of(self.call)
        refuses = any("&said" in line for line in self.before)
        return function(
            f"static {prototype.signature(f'guarded_{name}')}",
            [
                *(["static atomic_flag said = ATOMIC_FLAG_INIT;"] if refuses else []),
                "CUresult outcome;",
                *self.before,
                f"outcome = unguarded()->{name}({prototype.arguments});",
                *self.after,
                "return outcome;",
            ],
        )


def reaches_driver(call: Call) -> bool:
    return not call.name.startswith(PRIVATE_PREFIX) and not {"as", "unsupported"} & {*call.options}


def write(cuda: CudaApi, root: Path, folder: Path) -> None:
    calls = {name: call for name, call in sorted(cuda.api.calls.items()) if reaches_driver(call)}
    rules = check_rules.load(root.glob("api/cuda/*.rules"), calls)
    wrappers = [Wrapper(call, rules) for name, call in calls.items() if name not in rules.by_hand]
    for wrapper in wrappers:
        for parameter in prototype_of(wrapper.call).parameters:
            wrapper.add(parameter)
    wrappers = [wrapper for wrapper in wrappers if wrapper.before or wrapper.after]
    by_hand = sorted(rules.by_hand)
    write_source(
        folder / "guard_calls.h",
        [
            *includes("worker_calls.h"),
            "enum handle_kind {",
            *(f"    HANDLE_{kind}," for kind in rules.errors),
            "    HANDLE_KINDS",
            "};",
            "extern const CUresult handle_errors[HANDLE_KINDS];",
            "void guard_cover(struct driver *table);",
            *(prototype_of(calls[name]).signature(f"guarded_{name}") + ";" for name in by_hand),
        ],
    )
    write_source(
        folder / "guard_calls.c",
        [
            *includes("worker/guard_hooks.h"),
            "const CUresult handle_errors[HANDLE_KINDS] = {",
            *(f"    [HANDLE_{kind}] = CUDA_ERROR_{error}," for kind, error in rules.errors.items()),
            "};",
            "",
            *(wrapper.source() for wrapper in wrappers),
            function(
                "void guard_cover(struct driver *table)",
                [
                    f"table->{name} = guarded_{name};"
                    for name in [*(wrapper.call.name for wrapper in wrappers), *by_hand]
                ],
            ),
        ],
    )
