"""Settings for a whole process. Only the commands apply them: a library should leave its host's alone."""

import ctypes
import os
import platform

from image_transformer.files import cache_root


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Otherwise each step on a CPU spends a third of its time in page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def keep_compiled_programs() -> None:
    """JAX reads these when it is imported."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_root() / "compiled")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.3")
