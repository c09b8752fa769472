"""A sweep in a process of its own: `worker.py JOB FOLDER [PROCESS PORT]`."""

import functools
import os
import pickle
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp

import plefka as pf

GRID, SEEDS = {"temperature": [1.5, 2.0, -1.0]}, 7  # 21 experiments, a third of them invalid


def experiment(key, temperature):
    model = pf.sherrington_kirkpatrick(key, 4, scale=0.4, field_scale=0.3)
    solution = pf.solve(model, pf.Weiss(), temperature=temperature, solver=pf.Damped())
    total = jax.lax.fori_loop(0, 3, lambda _, x: x + solution.log_z, 0.0)  # a constant carry
    return {"solution": solution, "total": total, "bits": jax.random.bits(key, (2,), jnp.uint32)}


def logged(log, die_after=None):
    """An experiment that notes each run in a file, and can kill its process."""

    def note(x):
        if die_after is not None and len(log.read_text().split()) >= die_after:
            os.kill(os.getpid(), signal.SIGKILL)
        with log.open("a") as file:
            print(int(x), file=file)

    def function(key, x):
        jax.debug.callback(note, x)
        return x + jax.random.uniform(key)

    return function


def join_on_loopback(process, port):
    from jax._src.lib import _jax

    # JAX has no setting for the address of the CPU's collectives, which is the host name's.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def refusal(*arguments, **options):
    try:
        pf.sweep(*arguments, **options)
    except ValueError as error:
        return str(error)


def main(job, folder, process="0", port=None):
    jax.config.update("jax_enable_x64", True)
    folder, report = Path(folder), {}
    if job == "killed":
        function = logged(folder / "log", die_after=10)
        pf.sweep(function, {"x": jnp.arange(23)}, folder=folder / "chunks", chunk_size=4)
    if job == "hosts":
        join_on_loopback(int(process), port)
        report["unlike"] = refusal(lambda key: 1.0, n_seeds=2 + int(process))
    chunks = folder / f"chunks-{process}"  # the hosts share no files
    result = pf.sweep(experiment, GRID, n_seeds=SEEDS, folder=chunks, chunk_size=2)
    report |= {"devices": jax.device_count(), "leaves": jax.tree.leaves(result.values)}
    report |= {"diverged": result.diverged, "refused": refusal(lambda key: 1.0, folder=chunks)}
    (folder / f"report-{process}").write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
