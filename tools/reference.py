"""Writes the manual's two reference pages from the source: python tools/reference.py

Python's page comes from the signatures and docstrings of `refleet.__all__`. C++'s comes from the
public declarations in include/refleet/*.h and their `///` comments. Nothing needs to be built.
"""

import ast
import dataclasses
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
Definition = ast.FunctionDef | ast.ClassDef

PYTHON_INTRODUCTION = """\
# Python reference

This page lists every public name of the `refleet` package, with its arguments. For how the parts
work together, see the guides that the [README](../README.md) lists. `tools/reference.py` writes
this page from the docstrings, so edit those and not the page.

- The **plain step** is your forward and backward as PyTorch runs them without refleet.
- A **capture** runs the step once and records its ops as a **program**, which later calls run in
  place of your Python code. A **plan** says in which order ops run, and which of them run again.
- **Eager** code runs as it is written, with no capture.
- A **rank** is one process of a distributed job.

The [glossary](glossary.md) has the other terms, and [Strategies](strategies.md#settings) has the
keys and defaults of every `*_configs`."""

CPP_INTRODUCTION = """\
# C++ reference

This page lists the public declarations of each header, all in the namespace `refleet`.
`#include <refleet/refleet.h>` includes them all. Types in `detail` are conversions or base classes,
which your code need not name: `detail::Models` takes a module or a list of modules, and
`detail::OptimizerHandle` a `DistributedOptimizer`.

**Each description stands above the declaration that it describes.** The [glossary](glossary.md)
defines the terms. `tools/reference.py` writes this page from the headers, so edit those and not the
page."""


def parse_module(module: str) -> ast.Module:
    path = ROOT / "python" / module.replace(".", "/")
    files = (path / "__init__.py", path.with_suffix(".py"), path.with_suffix(".pyi"))
    return ast.parse(next(filter(Path.exists, files)).read_text())


def find_definition(module: str, name: str) -> Definition:
    """Follows imports to the statement that defines the name."""
    for node in parse_module(module).body:
        if isinstance(node, Definition) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and any(alias.name == name for alias in node.names):
            return find_definition(str(node.module), name)
    raise LookupError(f"{module} does not define {name}")


def python_definitions() -> Iterator[tuple[str, Definition]]:
    """Each public name, followed by its public methods if it is a class."""
    assignments = (node for node in parse_module("refleet").body if isinstance(node, ast.Assign))
    names = next(node.value for node in assignments if ast.unparse(node.targets[0]) == "__all__")
    for name in ast.literal_eval(names):
        definition = find_definition("refleet", name)
        yield name, definition
        for member in methods_of(definition):
            if member.name == "__call__" or not member.name.startswith("_"):
                yield f"{name}.{member.name}", member


def methods_of(definition: Definition) -> list[ast.FunctionDef]:
    body = definition.body if isinstance(definition, ast.ClassDef) else []
    return [node for node in body if isinstance(node, ast.FunctionDef)]


def parameter(argument: ast.arg, default: ast.expr | None = None) -> str:
    # An annotation may be quoted, to put off its evaluation.
    text = ast.unparse(argument).replace("'", "")
    return text if default is None else f"{text} = {ast.unparse(default)}"


def signature(name: str, function: ast.FunctionDef) -> str:
    spec = function.args
    positional = spec.posonlyargs + spec.args
    defaults = [None] * (len(positional) - len(spec.defaults)) + spec.defaults
    parts = list(map(parameter, positional, defaults))
    if spec.posonlyargs:
        parts.insert(len(spec.posonlyargs), "/")
    if spec.vararg or spec.kwonlyargs:
        parts.append("*" + (parameter(spec.vararg) if spec.vararg else ""))
    parts += map(parameter, spec.kwonlyargs, spec.kw_defaults)
    parts += ["**" + parameter(spec.kwarg)] if spec.kwarg else []
    parts = [part for part in parts if part != "self"]

    result = ast.unparse(function.returns or ast.Constant(None)).strip("'").removeprefix("_native.")
    decorators = " ".join(map(ast.unparse, function.decorator_list))
    if "property" in decorators:
        return f"{name}: {result}"
    ending = (
        "" if "contextmanager" in decorators or function.name == "__init__" else f" -> {result}"
    )
    line = f"{name}({', '.join(parts)}){ending}"
    if len(line) <= 100:
        return line
    return "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){ending}"])


def as_markdown(docstring: str) -> str:
    """Turns sections such as `Args:` into lists."""
    text = re.sub(r"^(Args|Returns|Raises|Attributes):$", r"**\1**\n", docstring, flags=re.M)
    text = re.sub(r"^    (\w+):", r"- `\1`:", text, flags=re.M)
    return re.sub(r"^    ( *)", lambda found: "  " * bool(found[1]), text, flags=re.M)


def python_page() -> str:
    definitions = list(python_definitions())
    links = ", ".join(f"[`{name}`](#{name.lower()})" for name, _ in definitions if "." not in name)
    parts = [PYTHON_INTRODUCTION, textwrap.fill(links, 100)]
    for name, definition in definitions:
        parts.append(f"{'###' if '.' in name else '##'} `{name}`")
        functions = [definition] if isinstance(definition, ast.FunctionDef) else []
        # A constructor that takes one of the core's objects is not for users.
        functions += [
            method
            for method in methods_of(definition)
            if method.name == "__init__"
            and "core" not in (argument.arg for argument in method.args.args)
        ]
        parts += [f"```py\n{signature(name, function)}\n```" for function in functions]
        for node in dict.fromkeys([definition, *functions]):
            parts.append(as_markdown(ast.get_docstring(node) or ""))
    return "\n\n".join(filter(None, parts)) + "\n"


@dataclasses.dataclass
class Declaration:
    """A C++ declaration without its function body. A class's `code` is its opening line."""

    code: str
    comment: list[str]
    members: list["Declaration"] | None = None


def parse_scope(lines: Iterator[str], is_public: bool) -> list[Declaration]:
    """Reads clang-formatted lines up to the closing brace of a namespace or class."""
    found: list[Declaration] = []
    comment: list[str] = []
    code = ""
    for line in lines:
        bare = re.sub(r"\s*//.*", "", line).strip()
        if not code and line.lstrip().startswith("///"):
            comment.append(line.strip().removeprefix("///").removeprefix(" "))
        elif not code and bare.startswith("}"):
            break
        elif not code and bare in ("public:", "protected:", "private:"):
            is_public = bare == "public:"
        elif bare and not bare.startswith("#"):
            code += line[: line.index(bare)] + bare + "\n"
            declarations = parse_statement(textwrap.dedent(code).strip(), comment, lines)
            if declarations is not None:
                found += declarations if is_public else []
                code, comment = "", []
    return found


def parse_statement(
    code: str, comment: list[str], lines: Iterator[str]
) -> list[Declaration] | None:
    """The public declarations that `code` makes or opens. None if it is not complete yet."""
    if scope := re.fullmatch(r"(?:template <.*>\n)?(namespace|class|struct) (\S+)[^;]*\{", code):
        members = parse_scope(lines, is_public=scope[1] != "class")
        if scope[1] == "namespace":
            return members if scope[2] == "refleet" else []
        return [Declaration(code, comment, members)]
    is_balanced = code.count("{") == code.count("}") and code.count("(") == code.count(")")
    if not is_balanced or not code.endswith((";", "}")):
        return None
    if re.fullmatch(r"(class|struct) \w+;", code):
        return []
    if code.endswith("}"):
        # Cut at the body or the member initializers, but not at a default argument of `= {}`.
        code = re.split(r"(?<![=\s])\s+(?:: |\{)", code)[0] + ";"
    return [Declaration(code.removeprefix("inline "), comment)]


def cpp_declarations() -> Iterator[tuple[str, list[Declaration]]]:
    for header in sorted((ROOT / "include" / "refleet").glob("*.h")):
        yield header.name, parse_scope(iter(header.read_text().splitlines()), is_public=True)


def as_code(declaration: Declaration) -> str:
    if declaration.members is None:
        return declaration.code
    lines = []
    for member in declaration.members:
        lines += [f"/// {line}".rstrip() for line in member.comment] + [as_code(member)]
    access = "\n public:" if re.search(r"^class ", declaration.code, re.M) else ""
    return "\n".join([declaration.code + access, textwrap.indent("\n".join(lines), "  "), "};"])


def cpp_page() -> str:
    parts = [CPP_INTRODUCTION]
    for header, declarations in cpp_declarations():
        parts += [f"## `<refleet/{header}>`"] if declarations else []
        for declaration in declarations:
            parts += ["\n".join(declaration.comment), f"```c++\n{as_code(declaration)}\n```"]
    return "\n\n".join(filter(None, parts)) + "\n"


def pages() -> dict[Path, str]:
    docs = ROOT / "docs"
    return {docs / "reference-python.md": python_page(), docs / "reference-cpp.md": cpp_page()}


if __name__ == "__main__":
    for page, contents in pages().items():
        page.write_text(contents)
