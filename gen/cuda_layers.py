"""The worker's layers over the driver: the backing of memory, the registry and the policies."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from gen import marshal
from gen import rules as rule_files
from gen.cuda_api import PRIVATE_PREFIX, CudaApi, prototype_of
from gen.description import Call, Crossing
from gen.header import Parameter, Shape
from gen.rules import Rule, Rules
from gen.symbols import legacy_twin
from gen.text import function, includes, write_source

OUTPUT_RULES = ("new", "in", "beside", "loose", "found", "counted", "lasting")
TABLES_BELOW = {
    "backing": "native_driver",
    "objects": "backed_driver",
    "policies": "tracked_driver",
}
TRANSLATED_HANDLES = ("CUgraph", "CUgraphNode")
NEED_NO_START = ("placeholders", "suspend")
HEADERS = {"guard": "guard/hooks.h", "suspend": "suspend/blockers.h"}


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


@dataclass
class Wrapper:
    """The statements around one call to the driver."""

    call: Call
    rules: Rules
    checks: list[str] = field(default_factory=list)  # the guard's, before the call
    notes: list[str] = field(default_factory=list)  # and after it
    before: list[str] = field(default_factory=list)  # the registry's
    after: list[str] = field(default_factory=list)

    def crossing(self, parameter: Parameter) -> Crossing:
        found = (c for c in self.call.crossings if c.parameter == parameter)
        return next(found, Crossing(parameter, "address"))

    def kind(self, parameter: Parameter) -> str:
        if parameter.target not in self.rules.errors:
            raise self.call.error(f"no `handle` rule names the type of `{parameter.declaration}`")
        return f"HANDLE_{parameter.target}"

    def require(self, parameter: Parameter, test: str) -> None:
        self.checks += [
            f"if ((outcome = {test}))",
            f'    return guard_refuse(&said, "{self.call.name}", "{parameter.name}", outcome);',
        ]

    def on_success(self, statement: str) -> None:
        self.after += ["if (!outcome)", f"    {statement}"]

    def owner(self, rule: Rule) -> str:
        if not rule.arguments:
            return "NO_HANDLE"
        if rule.arguments == "context":
            return "objects_current_context()"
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
        if rule:
            self.before.append("const uint64_t moment = handles_moment();")
            self.on_success(
                f"handle_{'retire' if rule == 'ends' else 'release'}({handle}, moment);"
            )

    def add_output(self, parameter: Parameter, rule: Rule) -> None:
        name, crossing = parameter.name, self.crossing(parameter)
        if parameter.shape is not Shape.POINTER:
            raise self.call.error(f"`{name}` is no output, so its rule cannot be `{rule.kind}`")
        how = rule.kind.upper() if rule.kind in ("new", "found", "counted", "lasting") else "OWNED"
        count = marshal.count_of(crossing) or "1"
        record = (
            f"handles_record({self.kind(parameter)}, {name}, {name}_count, ROUTE_{how}, "
            f"{self.owner(rule)});"
        )
        self.before.append(f"const size_t {name}_count = {name} ? {count} : 0;")
        if crossing.kind == "inout":
            # What the driver leaves alone would be the client's own invention.
            self.checks += [f"if ({name})", f"    memset({name}, 0, ({count}) * sizeof *{name});"]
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
            self.notes += [
                f"if (!outcome && {name})",
                f"    note_export({place}, sizeof({parameter.target}));",
            ]
        if rule.kind in ("admit", "both"):
            self.require(parameter, f"{name} ? admit_{rule.hook}({arguments}) : CUDA_SUCCESS")
        if rule.kind in ("note", "both"):
            self.notes += [f"if ({name})", f"    note_{rule.hook}(outcome, {arguments});"]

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

    def hooked(self, layer: str, inner: list[str]) -> list[str]:
        """The inner statements, inside the layer's hooks."""
        before, after = self.rules.hooks.get((self.call.name, layer), ("", ""))
        state = [f"&{layer}"] if before and after else []

        def invoke(hook: str, *first: str) -> str:
            name, _, arguments = hook.lstrip("+")[:-1].partition("(")
            return f"{layer}_{name}({', '.join(filter(None, [*first, arguments]))})"

        if after.startswith("+"):
            needed = ["!outcome", *re.findall(r"[(,]\*(\w+)", after)]
            inner = [*inner, f"if ({' && '.join(needed)})", f"    {invoke(after)};"]
        elif after:
            inner = [*inner, f"outcome = {invoke(after, *state, 'outcome')};"]
        if before:
            inner = [f"if (!(outcome = {invoke(before, *state)})) {{", *indented(inner), "}"]
        return [f"struct {layer}_call {layer};"] * len(state) + inner

    def guarded(self, inner: list[str]) -> list[str]:
        said = ["static atomic_flag said = ATOMIC_FLAG_INIT;"] * ("&said" in "".join(self.checks))
        checks, notes = (
            ["if (guard_is_on) {", *indented(lines), "}"] if lines else []
            for lines in (said + self.checks, self.notes)
        )
        return [*checks, *inner, *notes]

    def translated(self, inner: list[str]) -> list[str]:
        """The inner statements, which see the driver's handles in place of placeholders."""
        before, after = [], []
        for parameter in prototype_of(self.call).parameters:
            name, crossing = parameter.name, self.crossing(parameter)
            if parameter.target not in TRANSLATED_HANDLES or crossing.kind == "keep":
                continue
            count = marshal.count_of(crossing) or "1"
            if parameter.shape is Shape.VALUE:
                before.append(f"placeholders_resolve(&{name}, 1);")
            elif crossing.kind == "in":
                before.append(f"placeholders_resolve({name}, {count});")
            else:  # the call may change the count
                before.append(f"const size_t {name}_room = {count};")
                after.append(f"placeholders_restore({name}, {name}_room);")
        return [*before, *inner, *after]

    def source(self, layer: str) -> str:
        """Its function in the layer, or nothing if that has nothing to do."""
        name, prototype = self.call.name, prototype_of(self.call)
        callee = f"{TABLES_BELOW[layer]}->{name}"
        body = plain = [f"outcome = {callee}({prototype.arguments});"]
        if layer == "backing":
            if name in self.rules.backed:
                body = [f"outcome = backed_{name}({prototype.arguments});"]
            elif device := self.rules.retried.get(name):
                body = [f"RETRY(outcome, {callee}({prototype.arguments}), {device});"]
            body = self.hooked(layer, body)
        elif layer == "objects":
            body = self.hooked(layer, [*self.before, *body, *self.after])
        elif name in self.rules.by_hand:
            body = [f"outcome = (guard_is_on ? guarded_{name} : {callee})({prototype.arguments});"]
        for policy in reversed(self.rules.order if layer == "policies" else []):
            body = self.guarded(body) if policy == "guard" else self.hooked(policy, body)
            body = self.translated(body) if policy == "placeholders" else body
        signature = f"static {prototype.signature(f'{layer}_{name}')}"
        lines = ["CUresult outcome;", *body, "return outcome;"]
        return "" if body == plain else function(signature, lines)


def reaches_driver(call: Call) -> bool:
    return not call.name.startswith(PRIVATE_PREFIX) and not {"as", "unsupported"} & {*call.options}


def check_work_is_described(cuda: CudaApi, calls: dict[str, Call], rules: Rules) -> None:
    with_twins = {legacy_twin(symbol) for symbol in cuda.symbols if symbol != legacy_twin(symbol)}
    for name, call in calls.items():
        names_stream = any(p.type == "CUstream" for p in prototype_of(call).parameters)
        may_work = (names_stream or name in with_twins) and "timeslice" in rules.order
        if may_work and (name, "timeslice") not in rules.hooks:
            raise call.error("it uses a stream, so it needs a `timeslice:` rule")


def layer_source(layer: str, wrappers: list[Wrapper]) -> list[str]:
    sources = {w.call.name: source for w in wrappers if (source := w.source(layer))}
    patches = [f"table->{name} = {layer}_{name};" for name in sources]
    return [
        *sources.values(),
        function(f"static void {layer}_cover(struct driver *table)", patches),
    ]


def write(cuda: CudaApi, root: Path, folder: Path) -> None:
    calls = {name: call for name, call in sorted(cuda.api.calls.items()) if reaches_driver(call)}
    rules = rule_files.load(root.glob("api/cuda/*.rules"), calls)
    check_work_is_described(cuda, calls, rules)
    wrappers = [Wrapper(call, rules) for call in calls.values()]
    for wrapper in (w for w in wrappers if w.call.name not in rules.by_hand):
        for parameter in prototype_of(wrapper.call).parameters:
            wrapper.add(parameter)
    write_source(
        folder / "handle_kinds.h",
        [
            *includes("protocol/cuda_api.h"),
            "enum handle_kind {",
            *(f"    HANDLE_{kind}," for kind in rules.errors),
            "    HANDLE_KINDS",
            "};",
            "static const CUresult handle_errors[HANDLE_KINDS] = {",
            *(f"    [HANDLE_{kind}] = CUDA_ERROR_{error}," for kind, error in rules.errors.items()),
            "};",
            *(f"__typeof__({name}) guarded_{name};" for name in sorted(rules.by_hand)),
            *(f"__typeof__({name}) backed_{name};" for name in sorted(rules.backed)),
        ],
    )
    headers = [f"worker/policy/{HEADERS.get(p, f'{p}/{p}.h')}" for p in rules.order]
    start = [
        *(f"{x}_start();" for x in ["objects", "backing", *rules.order] if x not in NEED_NO_START),
        "for (int variant = 0; variant < 2; variant++) {",
        *(
            f"    {layer}_cover(layer_from_below(LAYER_{layer.upper()}, variant));"
            for layer in TABLES_BELOW
        ),
        "}",
    ]
    write_source(
        folder / "worker_layers.c",
        [
            *includes("worker/backing/backing.h", *headers),
            *(source for layer in TABLES_BELOW for source in layer_source(layer, wrappers)),
            function("void layers_start(void)", start),
        ],
    )
