"""Reads the commands, options and settings from the help that `culvert` prints."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Option:
    name: str
    value: str  # such as FILE; empty for a flag
    text: str

    @property
    def gist(self) -> str:
        return re.split(r" \(|[;.] ", self.text)[0]


@dataclass(frozen=True)
class Command:
    name: str
    arguments: str
    summary: str
    options: list[Option]

    @property
    def gist(self) -> str:
        return self.summary.split(". ")[0].rstrip(".")

    @property
    def verbs(self) -> list[str]:
        """The words to type as they stand, such as `create` in `token create NAME`."""
        return list(dict.fromkeys(re.findall(r"(?<!\S)[a-z]+(?!\S)", self.arguments)))

    @property
    def starts_program(self) -> bool:
        return "-- PROGRAM" in self.arguments


@dataclass(frozen=True)
class Usage:
    version: str
    summary: str
    commands: list[Command]
    settings: list[Option]


HELP = Option("--help", "", "explain the options")


def one_line(text: str) -> str:
    return " ".join(text.split())


def entries(help_text: str, heading: str) -> list[str]:
    """The items under a heading. Each starts two spaces in, and goes on in deeper lines."""
    section = re.search(rf"^{heading}.*:\n((?: .*\n)*)", help_text, re.MULTILINE)
    if not section:
        raise ValueError(f"this help has no heading '{heading}':\n{help_text}")
    return re.findall(r"^  (\S.*\n(?:   .*\n)*)", section[1], re.MULTILINE)


def parse_option(entry: str) -> Option:
    match = re.fullmatch(r"(--[\w-]+)(?: ([A-Z]\S*))?\s(.*)", entry, re.DOTALL)
    if not match:
        raise ValueError(f"expected `--name VALUE  text` in the help, not: {entry}")
    return Option(match[1], match[2] or "", one_line(match[3]))


def parse_command(name: str, help_text: str) -> Command:
    synopsis, summary, *_ = help_text.split("\n\n")
    arguments = one_line(synopsis.removeprefix(f"Usage: culvert {name}"))
    options = [parse_option(entry) for entry in entries(help_text, "Options")]
    return Command(name, arguments, one_line(summary), options)


def parse_setting(entry: str) -> Option:
    assignment, text = entry.split("\n", 1)
    name, values = assignment.split("=", 1)
    return Option(name, values, one_line(text))


def read(program: Path) -> Usage:
    def ask(*words: str) -> str:
        return subprocess.check_output([program, *words], text=True)

    overview = ask("--help")
    names = [entry.split()[0] for entry in entries(overview, "Commands")]
    return Usage(
        version=ask("--version").split()[1],
        summary=one_line(overview.split("\n\n")[1]),
        commands=[parse_command(name, ask(name, "--help")) for name in names],
        settings=[parse_setting(entry) for entry in entries(overview, "Settings")],
    )
