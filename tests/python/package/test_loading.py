"""A package that does not suit the installed torch says so, and how to mend it."""

import importlib
import runpy
import shutil
from pathlib import Path

import pytest

import refleet

PACKAGE = Path(refleet.__file__).parent


@pytest.fixture
def loader(tmp_path):
    return shutil.copy(PACKAGE / "_loading.py", tmp_path)


def test_a_source_folder(loader):
    with pytest.raises(ImportError, match=r"no compiled part\. Install it"):
        runpy.run_path(loader)


def test_another_release(loader, tmp_path):
    (tmp_path / "_torch_release.txt").write_text("1.13\n")
    with pytest.raises(ImportError, match=r"built for torch 1\.13, .*--no-build-isolation"):
        runpy.run_path(loader)


def test_another_build_of_the_release(loader, tmp_path, monkeypatch):
    def fail(name):
        raise ImportError("undefined symbol: _ZN3c10")

    shutil.copy(PACKAGE / "_torch_release.txt", tmp_path)
    monkeypatch.setattr(importlib, "import_module", fail)
    with pytest.raises(ImportError, match=r"another build of torch .*--no-build-isolation"):
        runpy.run_path(loader)
