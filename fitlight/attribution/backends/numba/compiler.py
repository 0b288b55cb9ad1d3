"""The compilation and caching of Numba loops, and their invocation on tensors."""

import hashlib
import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any

import numba
import numpy as np
import torch
from numba.core.registry import cpu_target
from numba.extending import register_jitable
from torch import Tensor

from fitlight.attribution.backends import gates
from fitlight.attribution.backends.numba.lanes import LANES

Loop = Callable[..., None]
COMPILE_LOCK = Lock()
force_inline = register_jitable(forceinline=True, _nrt=False)
"""The decorator of functions that are inlined into the loops, without reference counting."""


def compile_once(create_loop: Callable[..., Loop]) -> Callable[..., Loop]:
    """Memoise `create_loop`, and let only one thread compile at a time."""
    create_cached_loop = cache(create_loop)

    def get_loop(*arguments: Any) -> Loop:
        with COMPILE_LOCK:
            return create_cached_loop(*arguments)

    return get_loop


def compile_loop(loop: Loop, name: str, *argument_types: numba.types.Type, reassociate: bool = False) -> Loop:
    """Compile `loop` for one signature that serves all sizes, and cache the result on disk.

    Args:
        loop: The Python function.
        name: A unique prefix for the cache key.
        argument_types: The Numba type of each argument.
        reassociate: Whether the compiler may reorder floating-point sums.
    """
    # The key covers all sources and the processor. Numba's cache detects changes only in the loop's own file, and lets
    # different processors race for one entry.
    sources = b"".join(
        path.read_bytes() for path in (Path(gates.__file__), *sorted(Path(__file__).parent.glob("*.py")))
    )
    processor = repr(cpu_target.target_context.codegen().magic_tuple()).encode()
    loop.__qualname__ = f"{name}_{hashlib.sha256(sources + processor).hexdigest()[:16]}"
    create_compiler = partial(
        numba.njit,
        argument_types,
        nogil=True,
        error_model="numpy",
        fastmath={"reassoc", "contract", "nsz"} if reassociate else False,
        no_cfunc_wrapper=True,
    )
    try:
        return create_compiler(cache=True)(loop)
    except RuntimeError, OSError:  # The cache directory is unavailable or full, so each process compiles the loop.
        return create_compiler()(loop)


def allocate_aligned(*shape: int) -> Tensor:
    """Return an uninitialised float32 tensor that is aligned to a vector.

    NumPy allocates it, because NumPy requests huge pages, which make the first write much faster.
    """
    memory = np.empty(math.prod(shape) + LANES, np.float32)
    return torch.from_numpy(memory[-memory.ctypes.data // 4 % LANES :][: len(memory) - LANES].reshape(shape))


def call_loop(loop: Loop, *arguments: Any) -> None:
    """Call a compiled `loop`, passing tensors as NumPy arrays that share their memory."""
    loop(*(argument.detach().numpy() if isinstance(argument, Tensor) else argument for argument in arguments))
