"""JAX settings for the command line. The library itself changes none."""

import gc
import os
import warnings
from pathlib import Path

import jax

from .._support import trace_cache


def configure_jax() -> None:
    """Allow float64, and keep traced and compiled code on disk so that later runs start quickly."""
    gc.freeze()  # tracing triggers many collections, which need not scan the imported modules
    # JAX loads LAPACK later. On small matrices its threads only spin, and stall a busy machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    jax.config.update("jax_enable_x64", True)
    folder = os.environ.get("PLEFKA_CACHE_DIR")
    if folder == "" or (folder is None and jax.config.values["jax_compilation_cache_dir"]):
        return
    try:
        if folder is None:
            folder = str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plefka"))
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return  # without a cache, runs are slower and no less right
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    trace_cache.folder.set(Path(folder))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
