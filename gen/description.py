"""Reads the files of api/ and checks them against the headers. api/README.md has the language."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gen.header import Parameter, Prototype, Shape

CROSSING = re.compile(
    r"(?P<kind>in|out|inout|address|string|keep|codec|codec2)"
    r"(?::(?P<codec>\w+))?(?:\((?P<arguments>.*)\))?(?:\[(?P<count>.+)\])?"
)


class DescriptionError(Exception):
    pass


@dataclass(frozen=True)
class Crossing:
    """How one parameter gets to the other side."""

    parameter: Parameter
    kind: str
    count: str = ""
    codec: str = ""
    arguments: str = ""


@dataclass
class Call:
    place: str  # file:line
    area: str
    number: int | None
    name: str
    prototype: Prototype | None = None
    options: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    crossings: list[Crossing] = field(default_factory=list)

    def error(self, problem: str) -> DescriptionError:
        return DescriptionError(f"{self.place}: {self.name}: {problem}")


@dataclass
class Api:
    calls: dict[str, Call] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    plain_types: set[str] = field(default_factory=set)
    type_crossings: dict[str, str] = field(default_factory=dict)

    @property
    def numbered(self) -> list[Call]:
        return sorted((c for c in self.calls.values() if c.number), key=lambda c: c.number or 0)


def default_crossing(parameter: Parameter, api: Api) -> str | None:
    if written := api.type_crossings.get(parameter.type.replace(" ", "")):
        return written
    if parameter.holds_pointers and parameter.target not in api.plain_types:
        return None
    if parameter.shape is Shape.VALUE:
        return "address"
    if parameter.shape is Shape.POINTER:
        return "in" if parameter.is_const else "out"
    return "string" if parameter.shape is Shape.TEXT and parameter.is_const else None


def crossing_of(call: Call, parameter: Parameter, api: Api) -> Crossing:
    written = call.annotations.get(parameter.name) or default_crossing(parameter, api)
    if not written:
        raise call.error(f"say how `{parameter.declaration}` crosses")
    match = CROSSING.fullmatch(written)
    if not match or match["kind"].startswith("codec") != bool(match["codec"]):
        raise call.error(f"`{parameter.name}={written}` is not a way to cross")
    unsized = parameter.shape in (Shape.BYTES, Shape.TEXT) and not match["count"]
    if match["kind"] in ("in", "out", "inout") and unsized:
        raise call.error(f"give the length of `{parameter.name}`")
    if match["kind"] in ("out", "inout") and parameter.is_const:
        raise call.error(f"`{parameter.name}` is const, so it cannot be an output")
    return Crossing(parameter, **match.groupdict(default=""))


def read_call(place: str, area: str, words: list[str], options: Collection[str]) -> Call:
    if len(words) < 2 or not re.fullmatch(r"-|[1-9]\d{0,3}", words[0]):
        raise DescriptionError(f"{place}: a call starts with its wire number, or -, and its name")
    call = Call(place, area, None if words[0] == "-" else int(words[0]), words[1])
    for word in words[2:]:
        key, _, value = word.partition("=")
        if key in call.options or key[1:] in call.annotations:
            raise call.error(f"`{key}` is given twice")
        if key.startswith("."):
            call.annotations[key[1:]] = value
        elif key in options:
            call.options[key] = value
        else:
            raise call.error(f"`{key}` is not one of {', '.join(options)}")
    return call


def read_file(path: Path, options: Collection[str], api: Api) -> None:
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        words = line.partition("#")[0].split()
        if not words:
            continue
        if words[0] == "reason" and len(words) > 2:
            api.reasons[words[1]] = " ".join(words[2:])
        elif words[0] == "plain":
            api.plain_types.update(words[1:])
        elif words[0] == "type" and len(words) > 2:
            api.type_crossings["".join(words[1:-1])] = words[-1]
        else:
            call = read_call(f"{path}:{number}", path.stem, words, options)
            if call.name in api.calls:
                raise call.error(f"already described at {api.calls[call.name].place}")
            api.calls[call.name] = call


def complete(call: Call, api: Api) -> None:
    reason = call.options.get("unsupported")
    if reason is not None and reason not in api.reasons:
        raise call.error(f"no `reason {reason}` is defined")
    if not call.prototype:
        if reason is None:
            raise call.error("no header declares it")
        return
    if not call.number and not {"client", "as", "unsupported"} & call.options.keys():
        raise call.error("it needs a wire number")
    if unknown := call.annotations.keys() - {p.name for p in call.prototype.parameters}:
        raise call.error(f"it has no parameter `{min(unknown)}`")
    if call.number and "raw" not in call.options:
        call.crossings = [crossing_of(call, p, api) for p in call.prototype.parameters]


def load(
    paths: Iterable[Path], prototypes: Mapping[str, Prototype], options: Collection[str]
) -> Api:
    """Every prototype must be described, once, with only the given options."""
    api = Api()
    for path in sorted(paths):
        read_file(path, options, api)
    if missing := prototypes.keys() - api.calls.keys():
        raise DescriptionError(f"no line in api/ describes {', '.join(sorted(missing))}")
    owners: dict[int, Call] = {}
    for call in api.calls.values():
        call.prototype = prototypes.get(call.name)
        complete(call, api)
        if call.number and owners.setdefault(call.number, call) is not call:
            raise call.error(f"wire number {call.number} belongs to {owners[call.number].name}")
    return api
