"""Completions of the `culvert` command for bash, zsh and fish."""

import re
from shlex import quote

from gen.usage import HELP, Command, Option, Usage

NOTICE = "# Generated from `culvert --help`. Do not edit."

BASH = r"""
_culvert() {
    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]}
    local choices= files= folders= values= starts_program= i
    COMPREPLY=()
    # Bash splits --name=value into three words.
    [[ $word != = ]] || word=
    [[ $before != = ]] || before=${COMP_WORDS[COMP_CWORD - 2]}
    case $COMP_CWORD:${COMP_WORDS[1]} in
@CASES@
    esac
    for ((i = 2; i < COMP_CWORD; i++)); do
        [[ $starts_program && ${COMP_WORDS[i]} == -- ]] || continue
        if declare -F _command_offset >/dev/null; then
            _command_offset $((i + 1))
        elif ((i + 1 == COMP_CWORD)); then
            mapfile -t COMPREPLY < <(compgen -c -- "$word")
        else
            compopt -o default
        fi
        return
    done
    if [[ " $files " == *" $before "* ]]; then
        compopt -o default
    elif [[ " $folders " == *" $before "* ]]; then
        compopt -o dirnames
    elif [[ " $values " != *" $before "* ]]; then
        mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
    fi
}
complete -F _culvert culvert
"""

ZSH = r"""
local -a subcommands=(
@COMMANDS@
)
if ((CURRENT == 2)); then
    _describe command subcommands
    compadd -- --help --version
    return
fi
shift words
((CURRENT--))
case $words[1] in
@CASES@
esac
"""

FISH = """
function __fish_culvert_in
    set -l words (commandline -opc)
    test "$words[2]" = $argv[1]; and not contains -- -- $words
end
function __fish_culvert_program
    set -l words (commandline -opc)
    set -l dashes (contains -i -- -- $words); or return
    __fish_complete_subcommand --commandline $words[(math $dashes + 1)..] (commandline -ct)
end
complete -c culvert -f
complete -c culvert -n __fish_is_first_arg -l help
complete -c culvert -n __fish_is_first_arg -l version
"""


def bash_case(command: Command) -> str:
    options = [*command.options, HELP]
    lists = {
        "choices": [*command.verbs, *(option.name for option in options)],
        "files": [option.name for option in options if option.value == "FILE"],
        "folders": [option.name for option in options if option.value == "DIR"],
        "values": [option.name for option in options if option.value],
        "starts_program": ["yes"] * command.starts_program,
    }
    settings = [f"{name}={quote(' '.join(words))}" for name, words in lists.items() if words]
    return f"    *:{command.name}) {' '.join(settings)} ;;"


def bash(usage: Usage) -> str:
    names = " ".join(command.name for command in usage.commands)
    cases = [f"    1:*) choices='{names} --help --version' ;;", *map(bash_case, usage.commands)]
    return NOTICE + BASH.replace("@CASES@", "\n".join(cases))


def zsh_option(option: Option) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[][:\\]", r"\\\g<0>", text)

    if not option.value:
        return f"{option.name}[{escaped(option.gist)}]"
    action = {"FILE": "_files", "DIR": "_files -/"}.get(option.value, " ")
    return f"*{option.name}=[{escaped(option.gist)}]:{escaped(option.value)}:{action}"


def zsh_case(command: Command) -> str:
    specifications = [zsh_option(option) for option in [*command.options, HELP]]
    if command.verbs:
        specifications.append(f"1:action:({' '.join(command.verbs)})")
    if command.starts_program:
        specifications.append("*::program:_normal")
    lines = [f"{command.name}) _arguments -S", *map(quote, specifications)]
    return " \\\n    ".join(lines) + " ;;"


def zsh(usage: Usage) -> str:
    commands = [f"    {quote(f'{command.name}:{command.gist}')}" for command in usage.commands]
    body = ZSH.replace("@COMMANDS@", "\n".join(commands))
    body = body.replace("@CASES@", "\n".join(map(zsh_case, usage.commands)))
    return f"#compdef culvert\n{NOTICE}{body}"


def fish_lines(command: Command) -> list[str]:
    def text(words: str) -> str:
        return "'" + re.sub(r"['\\]", r"\\\g<0>", words) + "'"

    lines = [f"-n __fish_is_first_arg -a {command.name} -d {text(command.gist)}"]
    inside = f"-n '__fish_culvert_in {command.name}'"
    takes = {"": "", "FILE": " -rF", "DIR": " -xa '(__fish_complete_directories)'"}
    for option in [*command.options, HELP]:
        value = takes.get(option.value, " -x")
        lines.append(f"{inside} -l {option.name[2:]}{value} -d {text(option.gist)}")
    lines += [f"{inside} -a {verb}" for verb in command.verbs]
    if command.starts_program:
        lines.append(
            f"-n '__fish_seen_subcommand_from {command.name}' -a '(__fish_culvert_program)'"
        )
    return lines


def fish(usage: Usage) -> str:
    lines = [line for command in usage.commands for line in fish_lines(command)]
    return NOTICE + FISH + "".join(f"complete -c culvert {line}\n" for line in lines)
