"""Reads the rules for the worker's objects and policies. api/README.md has the language."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from gen.description import Call, DescriptionError

RULE = re.compile(
    r"(?P<kind>safe|ends|releases|new|loose|found|counted|lasting|exports|imports"
    r"|(?:in|beside|reach)(?=\()|(?:admit|note|both)(?=:))"
    r"(?::(?P<hook>\w+))?(?:\((?P<arguments>.+)\))?"
)
FUNCTION = r"(\+?\w+\(.*?\))?"
MARK = re.compile(r"by_hand|backed|retried\((\w+)\)")
HOOKS = re.compile(rf"(\w+):(?:none|{FUNCTION}:{FUNCTION})")


@dataclass(frozen=True)
class Rule:
    kind: str
    hook: str = ""
    arguments: str = ""


@dataclass
class Rules:
    errors: dict[str, str] = field(default_factory=dict)  # by type of handle
    of_types: dict[str, Rule] = field(default_factory=dict)
    of_parameters: dict[tuple[str, str], Rule] = field(default_factory=dict)
    by_hand: set[str] = field(default_factory=set)
    backed: set[str] = field(default_factory=set)
    retried: dict[str, str] = field(default_factory=dict)  # the device on which to make room
    order: list[str] = field(default_factory=list)
    # By call and layer: the function before the call and the one after, either perhaps empty.
    hooks: dict[tuple[str, str], tuple[str, str]] = field(default_factory=dict)


def read_rule(place: str, written: str) -> Rule:
    match = RULE.fullmatch(written)
    if not match:
        raise DescriptionError(f"{place}: `{written}` is not a rule")
    return Rule(**match.groupdict(default=""))


def read_hooks(place: str, written: str) -> tuple[str, ...]:
    match = HOOKS.fullmatch(written)
    if not match:
        raise DescriptionError(f"{place}: `{written}` is not LAYER:BEFORE(…):AFTER(…)")
    return match.groups(default="")


def read_calls(place: str, words: list[str], calls: Mapping[str, Call], rules: Rules) -> None:
    written = [word[1:].partition("=") for word in words if word.startswith(".")]
    hooks = [read_hooks(place, word) for word in words if word[0] != "." and ":" in word]
    devices = [match[1] for word in words if (match := MARK.fullmatch(word)) and match[1]]
    for pattern in (w for w in words if w[0] != "." and ":" not in w and not MARK.fullmatch(w)):
        matches = [call for name, call in calls.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise DescriptionError(f"{place}: no call that reaches the driver is `{pattern}`")
        for call in matches:
            assert call.prototype
            if "by_hand" in words:
                rules.by_hand.add(call.name)
            if "backed" in words:
                rules.backed.add(call.name)
            if devices:
                rules.retried[call.name] = devices[0]
            for layer, before, after in hooks:
                rules.hooks.setdefault((call.name, layer), (before, after))
            for name, _, rule in written:
                if name not in (parameter.name for parameter in call.prototype.parameters):
                    raise DescriptionError(f"{place}: {call.name} has no parameter `{name}`")
                if (call.name, name) in rules.of_parameters:
                    raise DescriptionError(f"{place}: `{name}` of {call.name} already has a rule")
                rules.of_parameters[call.name, name] = read_rule(place, rule)


def load(paths: Iterable[Path], calls: Mapping[str, Call]) -> Rules:
    rules = Rules()
    for path in sorted(paths):
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
            place, words = f"{path}:{number}", line.partition("#")[0].split()
            if len(words) == 3 and words[0] == "handle":
                rules.errors[words[1]] = words[2]
            elif words[:1] == ["order"]:
                rules.order = words[1:]
            elif len(words) > 2 and words[0] == "type":
                rules.of_types["".join(words[1:-1])] = read_rule(place, words[-1])
            else:
                read_calls(place, words, calls, rules)
    if unknown := {layer for _, layer in rules.hooks} - {*rules.order, "objects", "backing"}:
        raise DescriptionError(f"the `order` line does not name the policy `{min(unknown)}`")
    return rules
