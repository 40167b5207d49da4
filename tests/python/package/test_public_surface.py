"""Holds all that users may rely on against the list in tests/fixtures/public_surface.txt.

To record an addition: ./dev run python tests/python/package/test_public_surface.py
"""

import dataclasses
import inspect
import re
import runpy
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest

import refleet

ROOT = Path(__file__).resolve().parents[3]
RECORD = ROOT / "tests" / "fixtures" / "public_surface.txt"
SPECIAL_METHODS = ("__init__", "__call__", "__enter__", "__exit__")


def parameters_of(function):
    """Without annotations, whose text differs between versions of Python and torch."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # pybind11's functions have no signature.
        return ""
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members_of(kind):
    """Those that our classes define, and not those inherited from torch or Python."""
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("refleet")]
    members = {name: value for base in bases for name, value in vars(base).items()}
    if dataclasses.is_dataclass(kind):
        members |= dict.fromkeys(field.name for field in dataclasses.fields(kind))
    for name, value in members.items():
        if name in SPECIAL_METHODS or not name.startswith("_"):
            text = parameters_of(value) if callable(value) else ""
            # A constructor that takes one of the core's objects is not for users.
            if not (name == "__init__" and re.search(r"\bcore\b", text)):
                yield name + text


def settings_in(path, value):
    if isinstance(value, Mapping) and value:
        for key, item in value.items():
            yield from settings_in(f"{path}.{key}", item)
    else:
        yield f"{path} = {value!r}"


def python_surface():
    for name in refleet.__all__:
        value = getattr(refleet, name)
        if inspect.isclass(value):
            bases = [base.__name__ for base in value.__mro__[1:]]
            public = [base for base in bases if base in ("Optimizer", "RuntimeError")]
            yield f"class {name}({', '.join(public)})"
            yield from (f"{name}.{member}" for member in members_of(value))
        else:
            yield name + parameters_of(value)
    yield from (f"Group.{name}" for name in vars(refleet.Group()) if not name.startswith("_"))
    yield from settings_in("DistributedStrategy()", refleet.DistributedStrategy().__getstate__())


def program_surface(command=("refleet",)):
    text = subprocess.check_output([*command, "--help"], text=True)
    options, _, subcommands = text.partition("SUBCOMMANDS:")
    for flags in re.findall(r"^ {2,10}((?:-\w, +)?--[\w-]+|[a-z]+(?= [A-Z]))", options, re.M):
        yield " ".join([*command, *flags.split()])
    for name in re.findall(r"^  (\w+)", subcommands, re.M):
        yield from program_surface((*command, name))


def cpp_surface():
    def lines(scope, declarations):
        for declaration in declarations:
            code = " ".join(declaration.code.split()).replace("( ", "(").removesuffix(" {")
            yield f"{scope}: {code}"
            if declaration.members is not None:
                name = re.search(r"(?:class|struct) (\w+)", code)[1]
                yield from lines(f"{scope} {name}", declaration.members)

    tool = runpy.run_path(str(ROOT / "tools" / "reference.py"))
    for header, declarations in tool["cpp_declarations"]():
        yield header
        yield from lines(header, declarations)


SURFACES = {"python": python_surface, "program": program_surface, "c++": cpp_surface}


def surface(part):
    return {f"[{part}] {line}" for line in SURFACES[part]()}


@pytest.mark.parametrize("part", SURFACES)
def test_the_public_surface_is_as_recorded(part):
    if part == "program" and not shutil.which("refleet"):
        pytest.skip("the refleet program was not built")
    recorded = {line for line in RECORD.read_text().splitlines() if line.startswith(f"[{part}]")}
    present = surface(part)
    problems = {
        "Removed or changed, which breaks users' code. Restore these": recorded - present,
        f"Not recorded. If these are meant to be public, run ./dev run python {__file__}": (
            present - recorded
        ),
    }
    report = [
        "\n  ".join([f"{title}:", *sorted(lines)]) for title, lines in problems.items() if lines
    ]
    if report:
        pytest.fail("\n".join(report), pytrace=False)


if __name__ == "__main__":
    # This only adds. To withdraw something on purpose, delete its line from the record.
    known = RECORD.read_text().splitlines() if RECORD.exists() else []
    RECORD.write_text("\n".join(sorted(set(known).union(*map(surface, SURFACES)))) + "\n")
