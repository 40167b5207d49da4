"""The lint of the layers finds each kind of fault."""

import runpy

import pytest

from paths import ROOT

faults = runpy.run_path(str(ROOT / "tools" / "layers.py"))["faults"]


@pytest.mark.parametrize(
    ("path", "line", "fault"),
    [
        ("ir/a.cpp", '#include "compile/passes/passes.h"', "ir may not include compile/passes"),
        ("ir/a.cpp", '#include "plan/graph.h"', "ir may not include plan"),
        ("compile/cost/a.h", '#include "compile/a.h"', "compile/cost may not include compile,"),
        ("plan/a.cpp", "#include <c10/core/Device.h>", "may not include torch"),
        ("compile/passes/fusion/a.cpp", "if (device.is_cpu()) {", "may not test for a device"),
        ("new/a.cpp", "", "has no row"),
        ("compile/a.cpp", '#include "compile/passes/fusion/fusion.h"', None),
        ("train/state/a.cpp", '#include "train/update/dgc.h"', None),
    ],
)
def test_faults(path, line, fault, tmp_path):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(line + "\n")
    assert [fault in found for found in faults(tmp_path)] == ([True] if fault else [])
