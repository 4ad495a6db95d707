"""`solve`, against fatrop and against SciPy's L-BFGS-B on JAX's gradients."""

from functools import cache, partial

import pytest
from cart_pole import CART_POLE_WEIGHTS, build_cart_pole_problem
from constrained_tasks import CONSTRAINED_TASKS
from control_tasks import TASKS
from nlp_reference import solve_with_ipopt
from support import compare_with, mark_large, parametrize_sizes
from workloads import WEIGHTS, build_gaussian_problem

import fastpirl as fp

JAX_LABEL = "SciPy on JAX gradients"


@cache
def compile_fatrop(task_name, n_steps):
    from peers.fatrop import Fatrop

    return Fatrop((TASKS | CONSTRAINED_TASKS)[task_name], n_steps)


@compare_with("fatrop")
@pytest.mark.parametrize("search", ["one-start", "default-search"])
@parametrize_sizes("n_steps", [50], [200, 500])
@pytest.mark.parametrize("task_name", TASKS)
def test_solve_task(measure, notes, implementation, task_name, n_steps, search):
    """Both sides use one thread and Euler steps. fatrop uses one start in both groups."""
    task = TASKS[task_name]
    measure = partial(measure, operation=f"solve, {task_name}, {search}", size=f"{n_steps} steps")
    solve = partial(fp.solve, task.problem(n_steps), task.weights, threads=1)
    job = partial(solve, n_starts=0) if search == "one-start" else solve
    if implementation == "fastpirl":
        measure(job)
    else:
        peer_cost = measure(compile_fatrop(task_name, n_steps).compute_optimal_cost)
        assert solve().cost <= peer_cost * (1 + 1e-6)
        notes["relative cost difference"] = job().cost / peer_cost - 1


@compare_with("fatrop")
@parametrize_sizes("n_steps", [100], [300])
@pytest.mark.parametrize("task_name", CONSTRAINED_TASKS)
def test_solve_constrained_task(measure, notes, implementation, task_name, n_steps):
    task = CONSTRAINED_TASKS[task_name]
    measure = partial(measure, operation=f"constrained solve, {task_name}", size=f"{n_steps} steps")
    job = partial(fp.solve, task.problem(n_steps), task.weights, method="ddp", threads=1)
    if implementation == "fastpirl":
        best = measure(job)
        assert best.converged
        notes["violation"] = best.max_violation
    else:
        measure(compile_fatrop(task_name, n_steps).compute_optimal_cost)
        notes["cost relative to IPOPT's"] = job().cost / solve_with_ipopt(task, n_steps) - 1


@pytest.mark.table
@compare_with("jax")
def test_solve_user_functions(measure, implementation):
    if implementation == "fastpirl":
        job = partial(fp.solve, build_cart_pole_problem(), CART_POLE_WEIGHTS)
        measure(job, "solve, cart-pole functions", "100 controls")
    else:
        from peers.jax_systems import build_cart_pole_solve_job

        measure(
            build_cart_pole_solve_job(),
            "solve, cart-pole functions",
            "100 controls",
            label=JAX_LABEL,
            rounds=2,
        )


@pytest.mark.table
@compare_with("jax")
@pytest.mark.parametrize(
    ("n_dims", "n_gaussians"),
    [(2, 4), (2, 20), mark_large(2, 200), mark_large(3, 20), mark_large(5, 20), (7, 20)],
)
def test_solve_gaussians(measure, implementation, n_dims, n_gaussians):
    problem = build_gaussian_problem(n_gaussians, n_dims)
    measure = partial(measure, operation=f"solve, {n_dims}-D", size=f"6 × {n_gaussians}")
    if implementation == "fastpirl":
        measure(partial(fp.solve, problem, WEIGHTS), work=n_gaussians)
    else:
        from peers.jax_dmp import build_solve_job

        measure(build_solve_job(problem, WEIGHTS), label=JAX_LABEL)
