"""The pool of threads that runs chunks of work side by side."""

import os
import signal
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from plefka._support import device, threads
from plefka._support.threads import map_in_threads, thread_count

PATIENCE = 60  # seconds after which a test fails instead of hanging


@pytest.fixture(autouse=True)
def _three_threads(monkeypatch):
    monkeypatch.setenv("PLEFKA_THREADS", "3")


def thread_of(_):
    return threading.get_ident()


def test_results_come_in_order_although_the_first_chunk_finishes_last():
    last_has_run = threading.Event()

    def square(k):
        if k == 0:
            assert last_has_run.wait(PATIENCE)
        if k == 5:
            last_has_run.set()
        return k * k

    assert list(map_in_threads(square, range(6))) == [0, 1, 4, 9, 16, 25]
    assert list(map_in_threads(square, [])) == []


def test_the_caller_draws_the_chunks_and_only_a_few_ahead():
    drawn = []

    def chunks():
        for k in range(100):
            drawn.append(threading.get_ident())
            yield k

    for k in map_in_threads(abs, chunks()):
        assert len(drawn) <= k + 12
    assert drawn == [threading.get_ident()] * 100


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_under_a_transformation_the_calling_thread_does_the_work(transform):
    def total(x):
        assert set(map_in_threads(thread_of, range(4))) == {threading.get_ident()}
        return sum(map_in_threads(lambda k: k * x.sum(), range(4)))

    x = jnp.arange(2.0)
    np.testing.assert_array_equal(transform(total)(x), transform(lambda x: 6 * x.sum())(x))


def test_on_an_accelerator_the_calling_thread_does_the_work(monkeypatch):
    monkeypatch.setattr(device, "is_accelerator", lambda: True)
    assert set(map_in_threads(thread_of, range(4))) == {threading.get_ident()}


def test_pools_do_not_nest():
    def inner_threads(_):
        return threading.get_ident(), set(map_in_threads(thread_of, range(4)))

    for outer, inner in map_in_threads(inner_threads, range(4)):
        assert inner == {outer} != {threading.get_ident()}
    assert thread_count() == 3


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.enable_x64(not jax.config.jax_enable_x64),
        lambda: jax.default_device(jax.devices()[-1]),
        lambda: jax.default_matmul_precision("highest"),
        lambda: jax.default_prng_impl("rbg"),
        lambda: jax.disable_jit(),
        lambda: jax.debug_nans(True),
        lambda: jax.numpy_rank_promotion("warn"),
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: jax.threefry_partitionable(False),
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.set_mesh(jax.make_mesh((1,), ("x",))),
        lambda: np.errstate(divide="ignore"),
    ],
)
def test_the_callers_settings_hold_in_the_workers(setting):
    def settings(_):
        return jax.config.values, jax.sharding.get_mesh(), np.geterr()

    before = settings(None)
    with setting():
        assert list(map_in_threads(settings, range(4))) == [settings(None)] * 4 != [before] * 4


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_the_threads_and_the_caller_share_one_compilation(jit, compilations):
    together, traces = threading.Barrier(3, timeout=PATIENCE), []

    @jit
    def compiled(x):
        traces.append(None)
        return jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x), x)

    def call(x):
        together.wait()
        return compiled(x)

    with compilations() as seen:
        list(map_in_threads(call, np.ones((3, 5))))
        compiled(np.ones(5))
    assert (len(traces), len(seen)) == (1, 1)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_stops_the_pool(error):
    started, results, stopped = [], [], threading.Event()

    def work(k):
        started.append(k)
        if k == 2 and error is KeyboardInterrupt:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            stopped.wait(0.1)
        elif k == 2:
            raise error
        return k

    with pytest.raises(error):
        results.extend(map_in_threads(work, range(1000)))
    assert results == [0, 1][: len(results)]
    assert len(started) <= 14


def test_an_error_also_stops_the_chunks_within_a_running_chunk():
    inner_has_begun, steps = threading.Event(), []

    def step(k):
        steps.append(k)
        inner_has_begun.set()
        assert threads._pool_closed.get().wait(PATIENCE)

    def work(k):
        if k == 0:
            assert inner_has_begun.wait(PATIENCE)
            raise ZeroDivisionError
        return list(map_in_threads(step, range(100)))

    with pytest.raises(ZeroDivisionError):
        list(map_in_threads(work, range(2)))
    assert steps == [0]


def test_the_pool_is_sized_by_the_cores_and_the_memory(monkeypatch):
    monkeypatch.setenv("PLEFKA_MEMORY_GB", "1")
    assert [thread_count(size) for size in (0, 1e8, 2e8, 3e8, 2e9)] == [3, 3, 2, 1, 1]
    monkeypatch.delenv("PLEFKA_THREADS")
    if not hasattr(os, "sched_setaffinity"):
        pytest.skip("this system cannot restrict a process to some cores")
    cores = os.sched_getaffinity(0)
    assert 1 <= thread_count() <= len(cores)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert thread_count() == 1
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "all"])
def test_a_bad_limit_is_refused(value, monkeypatch):
    monkeypatch.setenv("PLEFKA_THREADS", value)
    with pytest.raises(ValueError, match=r"PLEFKA_THREADS is .* whole number of at least 1"):
        thread_count()


@pytest.mark.parametrize("count", [0, 1, 5])
def test_a_chunk_that_cannot_be_drawn_loses_none_of_those_before_it(count):
    def chunks():
        yield from range(count)
        raise ValueError("too large")

    results = threads.map_in_threads(lambda chunk: 2 * chunk, chunks(), threads=3)
    assert [next(results) for _ in range(count)] == [2 * k for k in range(count)]
    with pytest.raises(ValueError, match="too large"):
        next(results)
