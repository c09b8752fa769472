"""TAP on an SK model against optimistix, and what its gradient and covariance cost."""

import jax
import jax.numpy as jnp
import optimistix as optx
from timing import heading, race

import plefka as pf

N, SCALE, TOL = 2000, 0.5, 1e-6


def tap_map(m, args):
    couplings, squared, fields = args
    direct = jnp.matmul(couplings, m, precision="highest")
    reaction = jnp.matmul(squared, 1 - m**2, precision="highest")
    return jnp.tanh(fields + direct - m * reaction)


@jax.jit
def peer(model):
    # A damped step is half the residual, so half the tolerance stops at the same residual.
    solution = optx.fixed_point(
        lambda m, args: (m + tap_map(m, args)) / 2,
        optx.FixedPointIteration(rtol=0.0, atol=TOL / 2),
        jnp.tanh(model.fields),
        (model.couplings, model.couplings**2, model.fields),
        max_steps=1000,
    )
    return solution.value, solution.stats["num_steps"]


@jax.jit
def ours(model):
    solution = pf.solve(model, tol=TOL)
    return solution.means, solution.steps, solution.converged


def value_and_gradient(loss, max_steps=1000):
    return jax.jit(jax.value_and_grad(lambda m: loss(pf.solve(m, tol=TOL, max_steps=max_steps))))


@jax.jit
def cholesky_inverse(matrix):
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix), jnp.eye(len(matrix)))


def squared_means(solution):
    return jnp.sum(solution.means**2)


def main():
    model = pf.sherrington_kirkpatrick(jax.random.key(0), N, scale=SCALE, field_scale=0.3)
    heading(f"TAP, n = {N}, J = {SCALE}, float32, residual {TOL}")
    by_log_z, by_means = value_and_gradient(lambda s: s.log_z), value_and_gradient(squared_means)
    times = race(
        {
            "plefka": lambda: ours(model),
            "optimistix": lambda: peer(model),
            "value and gradient of log Z": lambda: by_log_z(model),
            "value and gradient of the means": lambda: by_means(model),
        },
        repeats=31,
    )
    assert times["plefka"].result[2]
    for name in ("plefka", "optimistix"):
        means, steps = times[name].result[:2]
        args = (model.couplings, model.couplings**2, model.fields)
        residual = jnp.abs(tap_map(means, args) - means).max()
        print(f"  {name}: {steps} steps, residual {residual:.1e}")
    solve = times["plefka"].warm
    print(f"  speed-up over optimistix: {times['optimistix'].warm / solve:.2f}")
    for name in list(times)[2:]:
        print(f"  {name}: {times[name].warm / solve:.2f} solves")
    for steps in (100, 100_000):
        memory = value_and_gradient(squared_means, steps).lower(model).compile().memory_analysis()
        print(f"  working memory at max_steps={steps}: {memory.temp_size_in_bytes / 1e6:.1f} MB")

    solution = pf.solve(model, tol=TOL)
    matrix = 1.5 * jnp.eye(N) - model.couplings
    times = race(
        {
            "covariance": lambda: pf.covariance(model, solution),
            "Cholesky inverse": lambda: cholesky_inverse(matrix),
        }
    )
    print(f"  covariance: {times['covariance'].warm / times['Cholesky inverse'].warm:.2f} inverses")


if __name__ == "__main__":
    main()
