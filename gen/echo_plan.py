"""What the echo tests do with each call: api/ read together with tests/echo/calls.txt."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from gen.cuda_api import CudaApi, prototype_of
from gen.description import Call, Crossing, DescriptionError, crossing_of
from gen.symbols import legacy_twin

FLAGS = ("untried", "local", "quiet")
SETTINGS = ("reaches", "optional", "show")
UNSEEN = "unseen"


@dataclass
class Plan:
    call: Call
    flags: set[str] = field(default_factory=set)
    settings: dict[str, str] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)  # parameter -> C expression
    annotations: dict[str, str] = field(default_factory=dict)
    crossings: list[Crossing] | None = None  # None if some parameter is not described

    @property
    def is_tried(self) -> bool:
        return self.crossings is not None and "untried" not in self.flags


def take_word(plan: Plan, word: str, place: str) -> None:
    key, _, value = word.partition("=")
    parameters = {p.name for p in prototype_of(plan.call).parameters}
    if word in FLAGS:
        plan.flags.add(word)
    elif key in SETTINGS:
        plan.settings[key] = value
    elif key.removeprefix(".") not in parameters:
        raise DescriptionError(f"{place}: {plan.call.name} has no parameter `{key}`")
    elif key.startswith("."):
        plan.annotations[key[1:]] = value
    else:
        plan.values[key] = value


def crossings_for(plan: Plan, cuda: CudaApi) -> list[Crossing] | None:
    call = dataclasses.replace(plan.call, annotations=plan.call.annotations | plan.annotations)
    try:
        return [
            Crossing(p, UNSEEN)
            if call.annotations.get(p.name) == UNSEEN
            else crossing_of(call, p, cuda.api)
            for p in prototype_of(call).parameters
        ]
    except DescriptionError:
        if plan.annotations:
            raise
        return None


def served_symbols(cuda: CudaApi) -> list[str]:
    return [s for s in cuda.symbols if "unsupported" not in cuda.call_behind(s).options]


def variant_of(symbol: str) -> str:
    return symbol.removeprefix(legacy_twin(symbol))


def load(cuda: CudaApi, path: Path) -> dict[str, Plan]:
    calls = map(cuda.call_behind, served_symbols(cuda))
    plans = {call.name: Plan(call) for call in calls}
    for number, line in enumerate(path.read_text().splitlines(), 1):
        names, _, words = line.partition("#")[0].partition(":")
        for name in names.split():
            if name not in plans:
                raise DescriptionError(f"{path}:{number}: {name} is not a served call")
            for word in words.split():
                take_word(plans[name], word, f"{path}:{number}")
    for plan in plans.values():
        plan.crossings = crossings_for(plan, cuda)
    return plans
