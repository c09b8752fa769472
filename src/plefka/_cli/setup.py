"""JAX settings for the commands. Importing the library changes no setting."""

import gc
import os
import warnings
from pathlib import Path

import jax
import platformdirs

_CACHE_BYTES = 200_000_000  # above this size, the least recently used code is deleted


def configure_jax() -> None:
    """Allow float64, and keep compiled code on disk so that later runs start quickly."""
    # Tracing triggers many garbage collections, which need not scan the imported modules.
    gc.freeze()
    # JAX has not loaded LAPACK yet, so this setting still takes effect. On small matrices, extra
    # LAPACK threads only busy-wait, which stalls a machine that is under load.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    jax.config.update("jax_enable_x64", True)
    folder = os.environ.get("PLEFKA_CACHE_DIR")
    if folder == "" or (folder is None and jax.config.values["jax_compilation_cache_dir"]):
        return
    try:
        # Use a dedicated subfolder, since JAX can limit the size of a cache only if that cache has
        # had a size limit from the start.
        place = Path(folder or platformdirs.user_cache_path("plefka"), "compiled")
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        _drop_unfinished_entries(place)
    except (OSError, RuntimeError):
        return  # without a cache, runs are slower but give the same results
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    jax.config.update("jax_compilation_cache_dir", str(place))
    jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _drop_unfinished_entries(cache: Path) -> None:
    """Delete cache entries that have no access time, such as those left by a killed process.

    JAX reads the access time of every entry before each write, so one such entry would make all
    writes fail.
    """
    names = set(os.listdir(cache))
    for name in names:
        if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
            (cache / name).unlink(missing_ok=True)
