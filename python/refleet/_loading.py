"""Loads the extension module, or says why it does not suit this torch."""

import importlib
from pathlib import Path

import torch

_REMEDY = (
    "Build it for this torch: pip install --no-build-isolation --no-cache-dir --force-reinstall "
    "--no-deps, with refleet's folder or git URL."
)


def _load() -> None:
    stamp = Path(__file__).with_name("_torch_release.txt")
    if not stamp.exists():
        raise ImportError(
            "this is refleet's source folder, which has no compiled part. Install it with pip, or "
            "use ./dev run."
        )
    built_for = stamp.read_text().strip()
    if torch.__version__.split(".")[:2] != built_for.split("."):
        raise ImportError(
            f"refleet was built for torch {built_for}, but this is torch {torch.__version__}. "
            f"{_REMEDY} Or install torch=={built_for}.*"
        )
    try:
        importlib.import_module("refleet._native")
    except ImportError as error:
        raise ImportError(
            f"refleet was built for another build of torch {built_for}, such as pip's in place of "
            f"conda's. {_REMEDY}"
        ) from error


_load()
