"""`solve`, `sample`, `learn`, `save` and `load`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, DTypeLike

from .core import validation
from .core.executors import to_executor
from .core.iteration import iterate_method, run_to_completion
from .core.progress import track_progress
from .estimators.demo_fitting import fit_demos
from .estimators.estimate import Estimate
from .estimators.inverse_problem import BoundsLike, InverseProblem
from .estimators.scenes import get_first_problem
from .estimators.selection import EstimatorFactory, build_estimator_options, select_estimator
from .fit import Fit
from .io.files import PathLike
from .model.problem import Problem
from .solvers.sampling import Sampler, Samples, Sampling, find_invalid_samples
from .solvers.selection import select_solver
from .solvers.solution import ForwardProblem, Solution

if TYPE_CHECKING:
    from .io.hdf5.runs import Journal


def _drop_none_options(**options: Any) -> dict[str, Any]:
    """Omit the options that are None, so that the method's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


def _build_destination(
    out: PathLike | None, setup: Mapping[str, Any], resume: bool, overwrite: bool
) -> Any:
    if out is None:
        if resume:
            raise ValueError("resume=True needs the file to resume from, as out=")
        return None
    from .io.hdf5.output_file import OutputFile

    return OutputFile(out, setup, resume, overwrite)


def _build_journal(
    out: PathLike | None, setup: Mapping[str, Any], resume: bool, overwrite: bool
) -> "Journal | None":
    if (destination := _build_destination(out, setup, resume, overwrite)) is None:
        return None
    from .io.hdf5.runs import Journal

    return Journal(destination)


def _iterate_solver(
    problem: Problem,
    weights: ArrayLike | Mapping[str, float],
    method: str,
    options: dict[str, Any],
    seed: int,
    threads: int | None,
    storage: tuple[PathLike | None, bool, bool],
    only_last: bool,
) -> Iterator[Solution]:
    """`storage` is (out, resume, overwrite)."""
    problem = validation.validate_type("problem", problem, Problem).rebuild_if_stale()
    seed = validation.validate_seed(seed)
    theta = options.get("theta")
    if method == "ddp" and isinstance(theta, Solution) and "states" not in options:
        # Its controls alone would diverge on an unstable system that has changed.
        is_compatible = problem.policy.goal is None and theta.path.shape == (
            problem.policy.n_steps + 1,
            len(problem.policy.start),
        )
        options["states"] = theta.path if is_compatible else None
    solver = select_solver(method, problem, options)
    column_weights = problem.build_column_weights(weights)
    task = ForwardProblem(problem, column_weights, seed, validation.validate_threads(threads))
    setup = {"problem": problem, "options": solver, "seed": seed, "weights": column_weights[:-1]}
    out, resume, overwrite = storage
    return iterate_method(solver, task, _build_journal(out, setup, resume, overwrite), only_last)


def solve_steps(
    problem: Problem,
    weights: ArrayLike | Mapping[str, float],
    *,
    method: str = "multistart",
    n_starts: int | None = None,
    max_iter: int | None = None,
    theta: ArrayLike | Solution | None = None,
    n_samples: int | None = None,
    noise: ArrayLike | None = None,
    seed: int = 0,
    threads: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Iterator[Solution]:
    """Run `solve` one iteration at a time.

    The parameters are those of `solve`, without `progress`. The loop may be left at any point.

    Yields
    ------
    Solution
        A complete result for each iteration. Only the last is `finished`.

    Examples
    --------
    >>> import fastpirl as fp
    >>> problem, weights = fp.paper_problem()
    >>> steps = fp.solve_steps(problem, weights, method="pi2", n_samples=64, max_iter=3)
    >>> [(step.n_iterations, step.finished) for step in steps]
    [(1, False), (2, False), (3, True)]
    """
    options |= _drop_none_options(
        n_starts=n_starts, max_iter=max_iter, theta=theta, n_samples=n_samples, noise=noise
    )
    storage = out, resume, overwrite
    return _iterate_solver(problem, weights, method, options, seed, threads, storage, False)


def solve(
    problem: Problem,
    weights: ArrayLike | Mapping[str, float],
    *,
    method: str = "multistart",
    n_starts: int | None = None,
    max_iter: int | None = None,
    theta: ArrayLike | Solution | None = None,
    n_samples: int | None = None,
    noise: ArrayLike | None = None,
    seed: int = 0,
    threads: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Solution:
    """Find the path of minimum cost under given weights.

    Parameters
    ----------
    problem : Problem
    weights : (F,) or dict
        The features' weights, in the order of `problem.names` or by name.
    method : {"multistart", "ddp", "lbfgs", "pi2", "mppi", "cem"}, default "multistart"
        "ddp" and "lbfgs" are single local solves: differential dynamic programming with multiple
        shooting (Newton's method for a policy with bases), and limited-memory BFGS.
        Only "ddp" and "multistart" accept constraints.
        "multistart" runs them from random starts, in rounds, until they find no better optimum:
        "ddp" if the problem has user functions and is within its size limits, and otherwise "lbfgs".
        The others use no derivatives, and end near an optimum: per-step PI², model predictive path
        integral control, and the cross-entropy method. The result's `algorithm` names what ran.
    n_starts : int, default 32
        "multistart" only: random starts in each round. With 0, only `theta` is refined.
    max_iter : int, optional
        The maximum number of rounds of "multistart" (8 by default), or of iterations of "ddp" (1000),
        "lbfgs" (2000), "pi2" (100), "mppi" or "cem" (300).
    theta : (P,) or Solution, optional
        The initial parameters; zero by default. "multistart" also takes several starts, (n, P).
    n_samples : int, default 1024
        A sampling method's rollouts in each iteration. "mppi" and "cem" hold them in memory.
    noise : float, (U,) or matrix, optional
        A sampling method's standard deviation, for Σ = γR⁻¹, or one for each control.
        "pi2" also takes a covariance shaped like R. There a DMP's ε is added to θ, a System's enters as
        ε√dt (eq. 4), and by default a DMP's θ gets the deviation `problem.noise_scale`, and each control
        of a System its own, from R and the bounds.
        For "mppi" and "cem" it is that of θ; by default it follows the cost's curvature, and adapts.
    seed : int, default 0
    threads : int, optional
        The maximum number of threads; all by default. No result depends on it.
    out : path, optional
        An HDF5 file that records each iteration, for `load` and `resume`.
    resume : bool, default False
        Continue the run in `out`, if there is one.
    overwrite : bool, default False
        Replace `out` if it exists.
    progress : bool, default False
        Show a progress bar.
    **options
        The options below, which are those of "pi2" unless stated otherwise.
        An option that the method does not have is a TypeError.

    Returns
    -------
    Solution
        The best parameters found, with their path and exact cost. Check its `converged`.

    Other Parameters
    ----------------
    states : (n_steps + 1, n_states), optional
        "ddp" and "multistart": a guess of a System's states, which need not follow the dynamics. Without
        it, and without `theta`, every state is guessed to be the start. "ddp" takes the states of a
        `Solution` that is passed as `theta`.
    noise_on : {"all", "active"}, default "all"
        Draw new noise for every basis function at every step, as in the paper, or hold one draw on
        the most active basis function until another becomes the most active.
    anneal : float, default 0.1
        The fraction of the noise that remains at the last iteration.
    temperature : float, optional
        A fixed λ. By default P ∝ exp(−10 (S − min)/(max − min)) at each step. "mppi" takes it
        too; its default gives an effective sample size of √n_samples.
    smoothness : float, default 0.1
        "mppi" and "cem": the noise's correlation time, as a fraction of the duration; 0 for white noise.
    elite : float, default 0.05
        "cem": the fraction of the samples that the next iteration is fitted to.
    average : {"activation", "plain"}, default "activation"
        Average the steps' updates with weights (N − i) ψ(i), or equally. "plain" is slower to
        start, but its fixed point is where the gradient is zero.
    reuse : bool, default False
        Keep the better half of the rollouts for the next iteration.
    own_control : bool, default True
        Add a step's own control cost to its cost-to-go, which eq. 6 leaves out.
    tolerance : float, default 1e-3
        The run has converged if its last iterations lowered the cost by less than this fraction.
        "ddp" (1e-10), "lbfgs" (1e-13) and "multistart" take it for the decrease that a step predicts.
    error_bound : float, default 1e-9
        The error allowed in lookup tables of Gaussians, as a fraction of a feature's peak; 0 for none.
    dtype : {"float64", "float32"}, default "float64"
        The precision in which exact Gaussians are evaluated. Sums stay in double.

    References
    ----------
    Theodorou, Buchli and Schaal (2010), "A generalized path integral control approach to
    reinforcement learning", JMLR 11.

    Aghasadeghi and Bretl (2011), "Maximum entropy inverse reinforcement learning in continuous
    state spaces with path integrals", eq. 6 and 7.

    Examples
    --------
    >>> import fastpirl as fp
    >>> problem, weights = fp.paper_problem()
    >>> best = fp.solve(problem, weights)
    >>> best.converged, best.path.shape
    (True, (101, 2))
    >>> best.cost < fp.solve(problem, weights, method="pi2", max_iter=10).cost
    True
    """
    options |= _drop_none_options(
        n_starts=n_starts, max_iter=max_iter, theta=theta, n_samples=n_samples, noise=noise
    )
    storage = out, resume, overwrite
    steps = _iterate_solver(problem, weights, method, options, seed, threads, storage, not progress)
    return run_to_completion(track_progress(steps, progress, "solve"))


def learn_steps(
    problem: Problem | Sequence[Problem],
    demos: Any,
    *,
    groups: ArrayLike | None = None,
    method: str = "maxent",
    n_samples: int | None = None,
    max_iter: int | None = None,
    prior: float | None = None,
    bounds: BoundsLike = None,
    start: Fit | None = None,
    seed: int = 0,
    threads: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Iterator[Fit]:
    """Run `learn` one iteration at a time.

    The parameters are those of `learn`, without `progress`. The loop may be left at any point.

    Yields
    ------
    Fit
        A complete result for each iteration. Only the last is `finished`.

    Examples
    --------
    >>> import fastpirl as fp
    >>> problem, weights = fp.paper_problem()
    >>> demo = fp.solve(problem, weights)
    >>> for fit in fp.learn_steps(problem, [demo], method="paper"):
    ...     if fit.n_iterations == 3:
    ...         break
    >>> fit.finished, fit.history["weights"].shape
    (False, (3, 6))
    """
    problems = problem
    problem = get_first_problem(problem)
    seed = validation.validate_seed(seed)
    options |= _drop_none_options(
        n_samples=n_samples, max_iter=max_iter, prior=prior, bounds=bounds, start=start
    )
    estimator = build_estimator_options(method, options)
    fitted_demos, recordings = fit_demos(problem, demos, problems, groups)
    inverse = InverseProblem(problem, fitted_demos, seed, validation.validate_threads(threads))
    setup = {"problem": problem, "options": estimator, "seed": seed, "demos": fitted_demos}
    factory = EstimatorFactory(
        partial(select_estimator, estimator, Fit, recordings), estimator.max_iter
    )
    return iterate_method(factory, inverse, _build_journal(out, setup, resume, overwrite))


def learn(
    problem: Problem | Sequence[Problem],
    demos: Any,
    *,
    groups: ArrayLike | None = None,
    method: str = "maxent",
    n_samples: int | None = None,
    max_iter: int | None = None,
    prior: float | None = None,
    bounds: BoundsLike = None,
    start: Fit | None = None,
    seed: int = 0,
    threads: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Learn the weights under which demos are likely.

    Parameters
    ----------
    problem : Problem or list of Problem
        A list gives each demo its own scene: its args, obstacles and maps. All have the same features.
    demos : list
        Each is a `Demo`, an array (T, D) or a `Solution`, which brings its own scene unless a list
        gives one. One demo need not be in a list.
    groups : list, optional
        A label for each demo. The error bars allow for dependence within a group: a person, a recording.
    method : {"maxent", "paper", "local", "apprenticeship", "kkt"}, default "maxent"
        "maxent" is maximum likelihood; only it gives error bars. It uses a closed form, Laplace's
        approximation or adaptive importance sampling, and `fit.algorithm` records which.
        "paper" is the cost-updating algorithm of Aghasadeghi and Bretl, for optimal demos.
        "local" compares each demo with samples around it, and needs many noisy demos.
        "apprenticeship" is max-margin apprenticeship learning, for optimal demos.
        "kkt" is inverse KKT, for demos that are exact optima of smooth features.
    n_samples : int, optional
        For "maxent", the final round's samples for each task (a distinct start, goal and duration);
        by default enough to make the Monte Carlo error a small fraction of the standard error. For
        "paper", each task's first random paths (10). For "local", the paths around each demo (500).
    max_iter : int, optional
        The maximum number of iterations: 300 for "maxent", 500 for "paper" and 100 for "apprenticeship".
    prior : float, default 100
        For "maxent", "paper" and "local": the Gaussian prior's standard deviation, in units of
        λ/(the feature's standard deviation under the quadratic costs).
    bounds : (lower, upper), optional
        On the weights; each side is a number, an array (F,) or None. By default "paper" and "kkt"
        keep weights non-negative, except a cost map's. "apprenticeship" always does, and takes no
        bounds. Effort, obstacles and deviations from the demos never get a negative weight.
    start : Fit, optional
        "maxent" only: an earlier fit of the same features and tasks, as a warm start.
    seed : int, default 0
    threads : int, optional
        The most threads to use; all by default. No result depends on it.
    out : path, optional
        An HDF5 file that records each iteration, for `load` and `resume`.
    resume : bool, default False
        Continue the run in `out`, if there is one.
    overwrite : bool, default False
        Replace `out` if it exists.
    progress : bool, default False
        Show a progress bar.
    **options
        The method's own options, below. One that the method does not have is a TypeError.

    Returns
    -------
    Fit
        The weights (F,), with their errors. Check its `converged` and `message`.

    Other Parameters
    ----------------
    error_bound : float, default 1e-9
        "maxent": the error allowed in lookup tables of Gaussians, as in `solve`.
    solver : {"multistart", "pi2"}, default "multistart"
        "paper": the forward solver.
    kappa : float, default 0.25
        "paper": λ is divided by 1 + κ whenever the cost gap Δ stalls.
    stall : float, default 0.5
        "paper": Δ has stalled if it changes by less than this fraction.
    patience : int, default 2
        "paper": the maximum number of iterations between two reductions of λ.
    cooling : float, default 1e-4
        "paper": the run ends when λ has fallen to this fraction of its initial value.
    true_weights : (F,), optional
        "paper": if given, the history holds Δ^G as "true_gap".
    noise : float, default 0.5
        "local": the samples' standard deviation, as a fraction of that under the quadratic costs.
    tolerance : float, default 1e-4
        "apprenticeship": the margin at which to stop, with each feature divided by its standard deviation.

    References
    ----------
    Aghasadeghi and Bretl (2011), "Maximum entropy inverse reinforcement learning in continuous
    state spaces with path integrals", for the model and "paper".

    Kalakrishnan, Pastor, Righetti and Schaal (2013), for "local".

    Abbeel and Ng (2004), "Apprenticeship learning via inverse reinforcement learning", ICML.

    Englert, Vien and Toussaint (2017), for "kkt".

    Examples
    --------
    >>> import fastpirl as fp
    >>> problem, truth = fp.paper_problem()
    >>> fit = fp.learn(problem, [fp.solve(problem, truth)])
    >>> print(fit.converged, abs(fit.weights - truth).max() < 0.1)
    True True
    """
    steps = learn_steps(
        problem, demos, groups=groups, method=method, n_samples=n_samples, max_iter=max_iter,
        prior=prior, bounds=bounds, start=start, seed=seed, threads=threads, out=out, resume=resume,
        overwrite=overwrite, **options,
    )  # fmt: skip
    return run_to_completion(track_progress(steps, progress, "learn"))


def sample(
    problem: Problem,
    n_samples: int,
    *,
    theta: ArrayLike | Solution | None = None,
    noise: ArrayLike | None = None,
    paths: bool = False,
    error_bound: float = 1e-9,
    dtype: DTypeLike = "float64",
    executor: Any = None,
    seed: int = 0,
    threads: int | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> Samples:
    """Roll out random parameters θ ~ N(theta, Σ), and return their features and known costs.

    Parameters
    ----------
    problem : Problem
    n_samples : int
    theta : (P,) or Solution, optional
        The mean; zero by default.
    noise : float or matrix, optional
        A standard deviation, for Σ = γR⁻¹, or a covariance shaped like R. By default it is
        `problem.noise_scale` for a DMP. A System's controls each have their own, from R and the bounds.
    paths : bool, default False
        Keep the paths too. Without them, `Samples.path` regenerates any one.
    error_bound : float, default 1e-9
        The error allowed in lookup tables of Gaussians, as a fraction of a feature's peak; 0 for none.
    dtype : {"float64", "float32"}, default "float64"
        The precision in which exact Gaussians are evaluated. Sums stay in double.
    executor : concurrent.futures.Executor or Dask client, optional
        Where to compute the blocks of samples; by default in this process.
    seed : int, default 0
    threads : int, optional
        The maximum number of threads: by default all, or 1 in an executor. No result depends on it.
    out : path, optional
        An HDF5 file to stream to, in bounded memory. The result's arrays are then memory maps.
    resume : bool, default False
        Continue the run in `out`, if there is one.
    overwrite : bool, default False
        Replace `out` if it exists.
    progress : bool, default False
        Show a progress bar.

    Returns
    -------
    Samples
        With `features` (n_samples, F) and `known_costs` (n_samples,).

    Examples
    --------
    >>> import fastpirl as fp
    >>> problem, _ = fp.paper_problem()
    >>> batch = fp.sample(problem, 1000, paths=True)
    >>> batch.features.shape, batch.paths.shape
    ((1000, 6), (1000, 101, 2))
    """
    problem = validation.validate_type("problem", problem, Problem).rebuild_if_stale()
    problem.refuse_constraints("sample")
    seed = validation.validate_seed(seed)
    options = Sampling(
        n_samples=n_samples,
        theta=theta,  # type: ignore[arg-type]  # `Sampling` converts its inputs
        noise=noise,  # type: ignore[arg-type]
        paths=paths,
        error_bound=error_bound,
        dtype=dtype,  # type: ignore[arg-type]
    )
    setup = {"problem": problem, "options": options, "seed": seed}
    # A stored run whose controls share one noise scale resumes with that scale.
    if not (resume and _build_destination(out, setup, resume, overwrite).has_stored_run()):
        setup["options"] = options = replace(options, scales_each_control=True)
    sampler = Sampler(problem, options, seed)
    threads = validation.validate_threads(threads)
    blocks = partial(
        sampler.iterate_blocks,
        threads,
        None if executor is None else to_executor(executor),
        progress,
    )
    if (destination := _build_destination(out, setup, resume, overwrite)) is not None:
        from .io.hdf5.samples import write_samples

        return write_samples(sampler, blocks, destination)
    count = options.n_samples
    validation.validate_memory_size(
        f"{count:,} samples", count * sampler.elements_per_sample, "stream them to a file with out="
    )
    arrays = (
        sampler.sample_block(0, count, threads)
        if executor is None and not progress
        else sampler.concatenate_blocks(blocks(0))
    )
    return sampler.build_result(arrays, *find_invalid_samples(arrays))


def save(result: Estimate | Solution, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a solution, or a fit of any kind, to an HDF5 file for `load`.

    Parameters
    ----------
    result : Solution or Estimate
        Also a `Plan`, a `Fit`, an `mdp.MDPFit` or a `roads.RouteFit`. `Samples` are written by
        `sample(out=)`.
    path : path
    overwrite : bool, default False
        Replace the file if it exists.

    Returns
    -------
    None

    Examples
    --------
    >>> import fastpirl as fp
    >>> best = fp.solve(*fp.paper_problem())
    >>> fp.save(best, "best.h5")
    >>> fp.load("best.h5").cost == best.cost
    True
    """
    from .io.hdf5.runs import save_result

    validation.validate_type("result", result, Estimate | Solution, "a fit or a solution")
    validation.validate_type("path", path, str | os.PathLike, "text or a Path")
    setup = {
        name: getattr(result, name)
        for name in ("problem", "demos", "world", "network")
        if hasattr(result, name)
    }
    save_result(result, _build_destination(path, setup, False, overwrite))


def load(path: PathLike, *, functions: Sequence[Callable[..., Any]] = ()) -> Any:
    """Read a result from a file that `save` or `out=` wrote.

    Parameters
    ----------
    path : path
    functions : list of functions, optional
        The dynamics and features that the problem uses. A file names them, and holds no code.

    Returns
    -------
    Solution, Plan, Samples, Estimate, Fit, mdp.MDPFit or roads.RouteFit
        The result or, if its run has not finished, the latest iteration.

    Examples
    --------
    >>> import fastpirl as fp
    >>> problem, weights = fp.paper_problem()
    >>> _ = fp.solve(problem, weights, out="run.h5")
    >>> stored = fp.load("run.h5")
    >>> stored.finished, stored.path.shape
    (True, (101, 2))
    """
    from .io.hdf5 import codec, container, runs, samples

    with container.open_stored_file(path) as file:
        setup = codec.decode_value(*file.read_setup(), functions)
        if file.kind == samples.FILE_KIND:
            return samples.read_samples(file, Sampler(**setup))
        return runs.read_result(file, setup)
