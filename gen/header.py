"""Reads function prototypes from C headers, with a real parser."""

import copy
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from pycparser import c_ast, c_generator, c_parser

# The system's own headers use extensions that the parser does not know.
STANDARD_TYPES = """#pragma once
typedef unsigned long size_t, uint64_t, uintptr_t;
typedef long int64_t;
typedef unsigned uint32_t;
typedef int int32_t;
typedef unsigned short uint16_t;
typedef unsigned char uint8_t;
"""


class Shape(Enum):
    VALUE = auto()  # a number, an opaque handle or a struct
    POINTER = auto()  # to something of known size
    TEXT = auto()  # char *
    BYTES = auto()  # void *
    FUNCTION = auto()


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str  # as written, such as "const CUgraphNode *"
    shape: Shape
    target: str  # what a pointer points to, without qualifiers; else the type
    is_const: bool  # of the target
    holds_pointers: bool  # the target has pointers that are not handles
    holds_handles: bool  # the target is a handle, or has one

    @property
    def declaration(self) -> str:
        return f"{self.type}{'' if self.type.endswith('*') else ' '}{self.name}"


@dataclass(frozen=True)
class Prototype:
    name: str
    returns: str
    parameters: tuple[Parameter, ...]

    def signature(self, name: str) -> str:
        parameters = ", ".join(p.declaration for p in self.parameters) or "void"
        return f"{self.returns} {name}({parameters})"

    @property
    def arguments(self) -> str:
        return ", ".join(p.name for p in self.parameters)


def preprocess(compiler: str, source: str, flags: Sequence[str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("stdlib.h", "stdint.h", "stddef.h", "string.h"):
            content = STANDARD_TYPES if name == "stddef.h" else "#include <stddef.h>\n"
            Path(folder, name).write_text(content)
        erased = ["-D__attribute__(x)=", "-D_Alignas(x)="]
        command = [compiler, "-E", "-P", "-nostdinc", f"-I{folder}", *erased, *flags, "-xc", "-"]
        return subprocess.run(
            command, input=source, stdout=subprocess.PIPE, text=True, check=True
        ).stdout


def spell(node: Any) -> str:
    node = inner = copy.deepcopy(node)
    while not isinstance(inner, c_ast.TypeDecl):
        inner = inner.type
    inner.declname = None
    return str(c_generator.CGenerator().visit(c_ast.Typename(None, [], None, node))).strip()


class Header:
    """The declarations of one preprocessed translation unit."""

    def __init__(self, text: str) -> None:
        self._typedefs: dict[str, Any] = {}
        self._records: dict[str, Any] = {}
        self.enumerators: list[str] = []
        unit = c_parser.CParser().parse(text)
        self._collect(unit)
        self.prototypes = {
            node.name: self._prototype(node)
            for node in unit.ext
            if isinstance(node, c_ast.Decl) and isinstance(node.type, c_ast.FuncDecl)
        }

    @property
    def typedef_names(self) -> list[str]:
        return list(self._typedefs)

    def _collect(self, node: Any) -> None:
        if isinstance(node, c_ast.Typedef):
            self._typedefs[node.name] = node.type
        elif isinstance(node, (c_ast.Struct, c_ast.Union)) and node.decls and node.name:
            self._records[node.name] = node
        elif isinstance(node, c_ast.Enumerator):
            self.enumerators.append(node.name)
        for child in node:
            self._collect(child)

    def _resolve(self, node: Any) -> Any:
        """Looks through typedefs and struct tags."""
        if isinstance(node, c_ast.TypeDecl):
            return self._resolve(node.type)
        if isinstance(node, c_ast.IdentifierType) and node.names[0] in self._typedefs:
            return self._resolve(self._typedefs[node.names[0]])
        if isinstance(node, (c_ast.Struct, c_ast.Union)) and not node.decls:
            return self._records.get(node.name, node)
        return node

    def _is_handle(self, pointer: Any) -> bool:
        target = self._resolve(pointer.type)
        return isinstance(target, c_ast.Struct) and not target.decls

    def _pointers_in(self, node: Any) -> Iterator[Any]:
        node = self._resolve(node)
        if isinstance(node, c_ast.PtrDecl):
            yield node
        elif isinstance(node, c_ast.ArrayDecl):
            yield from self._pointers_in(node.type)
        elif isinstance(node, (c_ast.Struct, c_ast.Union)):
            for member in node.decls or ():
                yield from self._pointers_in(member.type)

    def _contents(self, node: Any) -> tuple[bool, bool]:
        """Whether it holds pointers that are not handles, and whether it holds handles."""
        are_handles = [self._is_handle(pointer) for pointer in self._pointers_in(node)]
        return not all(are_handles), any(are_handles)

    def _parameter(self, name: str, node: Any) -> Parameter:
        if isinstance(node, c_ast.ArrayDecl):
            node = c_ast.PtrDecl([], node.type)
        resolved = self._resolve(node)
        if not isinstance(resolved, c_ast.PtrDecl) or self._is_handle(resolved):
            written = spell(node).removeprefix("const ")
            return Parameter(name, written, Shape.VALUE, written, False, *self._contents(node))
        target = resolved.type
        if isinstance(self._resolve(target), c_ast.FuncDecl):
            return Parameter(name, spell(node), Shape.FUNCTION, spell(node), False, True, False)
        is_const = "const" in target.quals
        bare = spell(target).removeprefix("const ") if is_const else spell(target)
        shape = {"void": Shape.BYTES, "char": Shape.TEXT}.get(bare, Shape.POINTER)
        return Parameter(name, spell(node), shape, bare, is_const, *self._contents(target))

    def _prototype(self, node: Any) -> Prototype:
        declared = node.type.args.params if node.type.args else ()
        parameters = tuple(self._parameter(p.name, p.type) for p in declared if p.name)
        return Prototype(node.name, spell(node.type.type), parameters)
