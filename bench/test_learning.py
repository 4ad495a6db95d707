"""`learn` and `plan`. A peer runs only the rollouts or the solves, so a speedup is a lower bound."""

from functools import cache, partial
from itertools import chain

import pytest
from support import (
    EXAMPLES,
    JAX_CHUNK_SIZES,
    SEED,
    compare_with,
    get_chunk_size,
    parametrize_sizes,
    require_package,
)
from workloads import build_twin_problem, build_uncached_job, write_reaches

import fastpirl as fp

pytestmark = pytest.mark.table
parametrize_demos = parametrize_sizes("n_demos", [4, 40], [400])
parametrize_recordings = parametrize_sizes("n_demos", [3, 20], [200])


@cache
def build_paper_scene():
    """The problem, its true weights, and a fit to draw demos from."""
    problem, true_weights = fp.paper_problem(SEED)
    return problem, true_weights, fp.learn(problem, fp.solve(problem, true_weights), max_iter=6)


@cache
def draw_demos(n_demos):
    return build_paper_scene()[2].draw(n_demos)


@cache
def count_work(method, n_demos):
    """The rollouts and the iterations of a fit, whichever of the twin problems needs fewer."""
    problem = build_paper_scene()[0]
    fits = [
        fp.learn(twin, draw_demos(n_demos), method=method)
        for twin in (problem, build_twin_problem(problem))
    ]
    return min(fit.n_rollouts for fit in fits), min(fit.n_iterations for fit in fits)


def measure_jax_rollouts(measure, implementation, problem, n_rollouts):
    from peers.jax_dmp import build_rollout_job

    job, fraction = build_rollout_job(problem, n_rollouts, get_chunk_size(implementation))
    measure(job, label="JAX (the rollouts alone)", work_fraction=fraction)


@compare_with(*JAX_CHUNK_SIZES)
@parametrize_demos
@pytest.mark.parametrize("method", ["maxent", "local", "kkt"])
def test_learn_by_rollouts(measure, implementation, method, n_demos):
    problem = build_paper_scene()[0]
    measure = partial(measure, operation=f"learn, {method}", size=f"{n_demos} demos")
    if implementation == "fastpirl":
        measure(
            build_uncached_job(fp.learn, problem, draw_demos(n_demos), method=method), work=n_demos
        )
    else:
        measure_jax_rollouts(measure, implementation, problem, count_work(method, n_demos)[0])


@compare_with("jax")
@parametrize_demos
@pytest.mark.parametrize("method", ["paper", "apprenticeship"])
def test_learn_by_solves(measure, implementation, method, n_demos):
    problem, true_weights, _ = build_paper_scene()
    measure = partial(measure, operation=f"learn, {method}", size=f"{n_demos} demos")
    if implementation == "fastpirl":
        measure(
            build_uncached_job(fp.learn, problem, draw_demos(n_demos), method=method), work=n_demos
        )
    else:
        from peers.jax_dmp import build_solve_job

        measure(
            build_solve_job(problem, true_weights, n_starts=9),
            label="SciPy on JAX gradients (the solves alone)",
            work_fraction=1 / count_work(method, n_demos)[1],
        )


@pytest.mark.large
@compare_with(*JAX_CHUNK_SIZES)
@pytest.mark.parametrize("n_samples", [10**5, 10**6])
@pytest.mark.parametrize("method", ["maxent", "paper"])
def test_learn_many_samples(measure, implementation, method, n_samples):
    problem = build_paper_scene()[0]
    measure = partial(measure, operation=f"learn, {method}, many samples", size=f"{n_samples:,}")
    if implementation == "fastpirl":
        job = build_uncached_job(
            fp.learn, problem, draw_demos(40), method=method, n_samples=n_samples
        )
        measure(job, work=n_samples, rounds=2)
    else:
        measure_jax_rollouts(measure, implementation, problem, n_samples)


@pytest.fixture
def recordings(tmp_path, n_demos):
    return fp.read_demos(write_reaches(tmp_path / "demos.csv", n_demos))


@pytest.fixture(scope="module")
def obstacles():
    return fp.read_obstacles(EXAMPLES / "obstacles.csv")


def learn_from_recordings(demos, obstacles=None):
    return fp.learn(fp.Problem.from_demos(demos, obstacles=obstacles), demos)


@compare_with(*JAX_CHUNK_SIZES)
@parametrize_recordings
def test_learn_from_recordings(measure, implementation, recordings, obstacles, n_demos):
    job = partial(learn_from_recordings, recordings, obstacles)
    measure = partial(measure, operation="learn from recordings", size=f"{n_demos} demos")
    if implementation == "fastpirl":
        measure(job, work=n_demos)
    else:
        fit = job()
        measure_jax_rollouts(measure, implementation, fit.problem, fit.n_rollouts)


@compare_with("jax")
@parametrize_recordings
def test_plan(measure, implementation, recordings, obstacles, n_demos):
    fit = learn_from_recordings(recordings, obstacles)
    job = partial(fit.plan, [0, 0], [1, 0], obstacles=fp.read_obstacles(EXAMPLES / "moved.csv"))
    if implementation == "fastpirl":
        measure(job, "plan", f"{n_demos} demos", work=n_demos)
    else:
        from peers.jax_dmp import build_solve_job

        plan = job()
        measure(
            build_solve_job(plan.problem, plan.weights),
            "plan",
            f"{n_demos} demos",
            label="SciPy on JAX gradients",
            work_fraction=1 / (1 + plan.n_raises),
        )


@compare_with()
@parametrize_recordings
def test_replan(measure, recordings, n_demos):
    fit = learn_from_recordings(recordings)
    job = partial(fit.plan, [0.3, 0.2], [1, 0], start_velocity=[0.6, 0.2])
    measure(job, "replan", f"{n_demos} demos", work=n_demos)


@compare_with()
@parametrize_recordings
def test_plan_with_constraints(measure, recordings, n_demos):
    constraints = {"via": [(1, [0.5, 0.35])], "bounds": (None, [2, 0.4]), "max_speed": 0.9}
    job = partial(learn_from_recordings(recordings).plan, [0, 0], [1, 0], duration=2, **constraints)
    measure(job, "plan under conditions", f"{n_demos} demos", work=n_demos)


@require_package("casadi")
@compare_with()
@parametrize_sizes("n_demos", [6], [60])
def test_learn_with_sensor_noise(measure, n_demos):
    """Noisy lane changes, each with its own problem. CasADi only generates the demos."""
    from sensor_noise import build_recordings

    batches = [build_recordings("given", SEED + k) for k in range(-(-n_demos // 12))]
    problems, demos = (list(chain(*parts))[:n_demos] for parts in zip(*batches, strict=True))
    measure(
        partial(fp.learn, problems, demos),
        "learn through sensor noise",
        f"{n_demos} demos",
        work=n_demos,
        rounds=2,
    )
