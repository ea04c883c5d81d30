"""Writes the man page and the shell completions from the help of a built `culvert`."""

import argparse
import os
import re
import time
from pathlib import Path

from gen import completions, usage
from gen.usage import Option, Usage


def roff(text: str) -> str:
    """A line that roff prints as it stands, but with `quoted` words in bold."""
    escapes = {"\\": r"\e", "-": r"\-", "'": r"\(aq", "~": r"\(ti", '"': r"\(dq"}
    return r"\&" + re.sub("`([^`]*)`", r"\\fB\1\\fR", text.translate(str.maketrans(escapes)))


def item(option: Option, joiner: str) -> list[str]:
    value = rf"{joiner}\fI{roff(option.value)}\fR" if option.value else ""
    return [".TP", rf"\fB{roff(option.name)}\fR{value}", roff(option.text)]


def man_page(help_: Usage) -> str:
    built = time.gmtime(float(os.environ.get("SOURCE_DATE_EPOCH") or time.time()))
    lines = [
        rf'.TH CULVERT 1 {time.strftime("%Y-%m-%d", built)} "culvert {help_.version}"',
        ".nh",
        ".ad l",
        ".SH NAME",
        r"culvert \- run CUDA programs where there is no GPU",
        ".SH SYNOPSIS",
        roff("`culvert` COMMAND [OPTION]..."),
        ".br",
        roff("`culvert` [COMMAND] `--help`"),
        ".br",
        roff("`culvert --version`"),
        ".SH DESCRIPTION",
        roff(help_.summary),
        ".SH COMMANDS",
    ]
    for command in help_.commands:
        synopsis = roff(f"`culvert {command.name}` {command.arguments}")
        lines += [f".SS {command.name}", synopsis, ".PP", roff(command.summary)]
        lines += [line for option in command.options for line in item(option, " ")]
    lines.append(".SH ENVIRONMENT")
    lines += [line for setting in help_.settings for line in item(setting, "=")]
    lines += [".SH SEE ALSO", r"The manual, in the installation's \fIshare/doc/culvert\fR.", ""]
    return "\n".join(lines)


PAGES = {
    "man/man1/culvert.1": man_page,
    "bash-completion/completions/culvert": completions.bash,
    "zsh/site-functions/_culvert": completions.zsh,
    "fish/vendor_completions.d/culvert.fish": completions.fish,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("share", type=Path, help="the folder that is installed as share")
    args = parser.parse_args()
    help_ = usage.read(args.program)
    for name, write in PAGES.items():
        path = args.share / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(write(help_))


if __name__ == "__main__":
    main()
