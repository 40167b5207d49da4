"""The kernels that refleet generates for the simulated device."""

import ctypes
from collections.abc import Callable

from simulated_device import _library

_library.sim_compile_with_nvrtc.restype = ctypes.c_char_p

# Of every kernel since this module was imported.
sources: list[str] = []
# May change a source before it is compiled. None stands for a missing compiler.
rewrite: Callable[[str], str | None] = str

_latest = ctypes.create_string_buffer(0)


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _hook(source: bytes) -> int | None:
    global _latest
    sources.append(source.decode())
    text = rewrite(sources[-1])
    _latest = ctypes.create_string_buffer((text or "").encode())
    return None if text is None else ctypes.addressof(_latest)


def compile_with_nvrtc(source: str, architecture: int) -> str:
    """The assembler's log and the PTX, or the error."""
    return str(_library.sim_compile_with_nvrtc(source.encode(), architecture).decode())


def cached_image_bytes(source: str) -> int:
    """The size of the image for sm_90, from the cache on disk if it is there."""
    return int(_library.sim_cached_image_bytes(source.encode()))


_library.sim_set_source_hook(_hook)
