"""Communication between the processes of `jax.distributed`. A single process sends nothing."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def gather(array: np.ndarray) -> np.ndarray:
    """Return the arrays of all hosts, concatenated along the first axis."""
    if jax.process_count() == 1:
        return array
    from jax.experimental.multihost_utils import process_allgather

    joined = process_allgather(_as_bytes(array), tiled=True) if array.size else array
    return joined.view(array.dtype).reshape(len(array) * jax.process_count(), *array.shape[1:])


def broadcast(array: np.ndarray) -> np.ndarray:
    """Return the first host's array on every host."""
    if jax.process_count() == 1 or not array.size:
        return array
    from jax.experimental.multihost_utils import broadcast_one_to_all

    sent = np.array(broadcast_one_to_all(_as_bytes(array)), np.uint8)
    return sent.view(array.dtype).reshape(array.shape)


def largest(number: float) -> float:
    """Return the maximum of a number over all hosts."""
    return float(gather(np.array([number], float)).max())


def check_agreement(digest: str) -> None:
    """Raise an error on every host unless all hosts pass the same digest."""
    digests = gather(np.frombuffer(digest.encode(), np.uint8)[None])
    if np.any(digests != digests[:1]):
        raise ValueError(
            "The hosts were given different sweeps. Run the same script on each host, with the "
            "same data and software versions."
        )


def on_first(action: Callable[..., None], *arguments: Any) -> None:
    """Call `action` on the first host only.

    If the call fails, the other hosts raise an error too, instead of waiting forever.
    """
    message = b""
    try:
        if jax.process_index() == 0:
            action(*arguments)
    except Exception as error:
        message = f"The sweep failed on the first host: {error}".encode(errors="replace")
        raise
    finally:
        length = int(broadcast(np.array([len(message)]))[0])
        message = broadcast(np.frombuffer(message.ljust(length), np.uint8)).tobytes()
    if message:
        raise ValueError(message.decode())


def _as_bytes(array: np.ndarray) -> np.ndarray:
    """View an array as bytes, which are sent unchanged whether 64-bit mode is on or off."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
