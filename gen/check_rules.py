"""Reads the rules for a confined worker's checks. api/README.md has the language."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from gen.description import Call, DescriptionError

RULE = re.compile(
    r"(?P<kind>safe|ends|releases|loose|found|counted|lasting|exports|imports"
    r"|(?:in|beside|reach)(?=\()|(?:admit|note|both)(?=:))"
    r"(?::(?P<hook>\w+))?(?:\((?P<arguments>.+)\))?"
)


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


def read_rule(place: str, written: str) -> Rule:
    match = RULE.fullmatch(written)
    if not match:
        raise DescriptionError(f"{place}: `{written}` is not a rule")
    return Rule(**match.groupdict(default=""))


def read_calls(place: str, words: list[str], calls: Mapping[str, Call], rules: Rules) -> None:
    written = [word[1:].partition("=") for word in words if word.startswith(".")]
    for pattern in (word for word in words if word[0] != "." and word != "by_hand"):
        matches = [call for name, call in calls.items() if fnmatchcase(name, pattern)]
        if not matches:
            raise DescriptionError(f"{place}: no call that reaches the driver is `{pattern}`")
        for call in matches:
            assert call.prototype
            if "by_hand" in words:
                rules.by_hand.add(call.name)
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
            elif len(words) > 2 and words[0] == "type":
                rules.of_types["".join(words[1:-1])] = read_rule(place, words[-1])
            else:
                read_calls(place, words, calls, rules)
    return rules
