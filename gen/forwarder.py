"""Writes the entry points of a library that passes every call on to another.

packaging/wheel/forwarder.c says why, and fills in their targets.
"""

import argparse
import subprocess
from pathlib import Path

ENTRY = """
    .text
    .globl {name}
    .type {name}, @function
{name}:
    jmp *.Ltarget_{name}(%rip)
    .size {name}, . - {name}
    .section .rodata
.Lname_{name}:
    .asciz "{name}"
    .data
    .quad .Lname_{name}
.Ltarget_{name}:
    .quad 0
"""

TABLE = """
    .data
    .balign 8
    .globl forwards
    .hidden forwards
forwards:
{entries}
    .quad 0, 0
    .section .note.GNU-stack, "", @progbits
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nm", default="nm")
    parser.add_argument("library", type=Path)
    parser.add_argument("output", type=Path)
    args = parser.parse_args()
    listing = [args.nm, "--dynamic", "--defined-only", "--format=posix", args.library]
    symbols = [line.split() for line in subprocess.check_output(listing, text=True).splitlines()]
    entries = [ENTRY.format(name=name) for name, kind, *_ in symbols if kind == "T"]
    args.output.write_text(TABLE.format(entries="".join(entries)))


if __name__ == "__main__":
    main()
