"""JAX settings for the command line. The library itself changes none."""

import gc
import os
import warnings
from pathlib import Path

import jax
import platformdirs

_CACHE_BYTES = 200_000_000  # past which the least recently used code is dropped


def configure_jax() -> None:
    """Allow float64, and keep compiled code on disk so that later runs start quickly."""
    gc.freeze()  # tracing triggers many collections, which need not scan the imported modules
    # JAX loads LAPACK later. On small matrices its threads only spin, and stall a busy machine.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    jax.config.update("jax_enable_x64", True)
    folder = os.environ.get("PLEFKA_CACHE_DIR")
    if folder == "" or (folder is None and jax.config.values["jax_compilation_cache_dir"]):
        return
    try:
        # JAX can bound only a folder that it has always kept within a bound.
        place = Path(folder or platformdirs.user_cache_path("plefka"), "compiled")
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        _drop_unfinished_entries(place)
    except (OSError, RuntimeError):
        return  # without a cache, runs are slower and no less right
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_compilation_cache_dir", str(place))
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _drop_unfinished_entries(cache: Path) -> None:
    """Delete the entries whose time of last use was never written, as after a kill.

    JAX reads every entry's time before each write, so one such entry would stop all writes.
    """
    names = set(os.listdir(cache))
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
            (cache / name).unlink(missing_ok=True)
