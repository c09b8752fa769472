"""What defaults ask of the hardware."""

from typing import Any

import jax


def default_device() -> Any:
    """Return the device on which JAX puts new work, which `jax.default_device` can change."""
    chosen = jax.default_device.value  # a device, the name of a platform, or None
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen


def local_devices() -> list:
    """Return this host's devices on the platform of the default device."""
    return jax.local_devices(backend=default_device().platform)


def can_call_back() -> bool:
    """Whether compiled code can call Python. That needs a CPU device, even beside a GPU.

    JAX has none if JAX_PLATFORMS names only other platforms, as JAX_PLATFORMS=cuda does.
    """
    try:
        jax.local_devices(backend="cpu")
    except RuntimeError:
        return False
    return True


def is_accelerator() -> bool:
    """Whether work runs on a GPU or the like.

    There, each iteration of a loop costs a launch, so blocks should be few and large. On a CPU they
    should stay in the cache.
    """
    return default_device().platform != "cpu"


def sized(on_cpu: int, on_accelerator: int) -> int:
    """The size that suits the device."""
    return on_accelerator if is_accelerator() else on_cpu
