"""Plain NumPy reference versions of the kernels: one sample at a time, with M formed explicitly."""

import numpy as np

import fastpirl as fp


def apply_philox(counter, key):
    a, b, c, d = counter
    k0, k1 = key
    for _ in range(10):
        hi0, lo0 = divmod(0xD2511F53 * a, 2**32)
        hi1, lo1 = divmod(0xCD9E8D57 * c, 2**32)
        a = hi1 ^ b ^ k0
        b = lo1
        c = hi0 ^ d ^ k1
        d = lo0
        k0 = (k0 + 0x9E3779B9) % 2**32
        k1 = (k1 + 0xBB67AE85) % 2**32
    return a, b, c, d


def generate_normals(seed, stream, sample, count):
    values = []
    for block in range(-(-count // 4)):
        words = apply_philox(
            (sample % 2**32, sample >> 32, block, stream), (seed % 2**32, seed >> 32)
        )
        for first, second in (words[:2], words[2:]):
            radius = np.sqrt(-2 * np.log((first + 0.5) / 2**32))
            angle = 2 * np.pi * second / 2**32
            values += [radius * np.cos(angle), radius * np.sin(angle)]
    return np.array(values[:count])


def compute_bases(dmp):
    """ψ and g at every step, the settling ones included."""
    steps = dmp.n_steps + round(dmp.settle * dmp.n_steps / dmp.duration)
    phase = np.exp(-dmp.alpha_x * np.arange(steps) / dmp.n_steps)[:, None]
    centres = np.exp(-dmp.alpha_x * np.linspace(0, 1, dmp.n_basis))
    kernels = np.exp(-0.5 * ((phase - centres) / (0.55 * np.gradient(centres))) ** 2)
    psi = kernels / kernels.sum(axis=1, keepdims=True)
    return psi, psi * phase


def simulate_rollout(problem, theta, epsilon):
    """Positions, velocities and accelerations; `epsilon` is (n_steps, D, B)."""
    dmp = problem.policy
    mass = problem.plant
    tau = dmp.duration
    dt = dmp.duration / dmp.n_steps
    y = dmp.start
    z = 0 * dmp.start
    x = y + (0 if mass is None or mass.offset is None else mass.offset)
    v = z
    positions = [x]
    velocities = [v]
    accelerations = []
    for t, g in enumerate(compute_bases(dmp)[1]):
        forcing = (theta + (epsilon[t] if t < dmp.n_steps else 0)) @ g
        a = desired_acceleration = (
            dmp.alpha_z * (dmp.beta_z * (dmp.goal - y) - tau * z) + forcing
        ) / tau**2
        if mass is not None:
            u = (
                mass.mass * desired_acceleration
                + mass.friction * v
                + mass.k_p * (y - x)
                + mass.k_d * (z - v)
            )
            a = (u - mass.friction * v) / mass.mass
        y = y + dt * z
        z = z + dt * desired_acceleration
        x = x + dt * v
        v = v + dt * a
        positions.append(x), velocities.append(v), accelerations.append(a)
    return np.array(positions), np.array(velocities), np.array(accelerations)


def signed_distances(obstacles, points):
    differences = np.abs(points[:, None] - obstacles.centres) - obstacles.sizes / 2
    return (
        np.linalg.norm(np.maximum(differences, 0), axis=2)
        + np.minimum(differences.max(axis=2), 0)
        - obstacles.radii
    )


def compute_step_features(feature, dmp, x, v, a):
    dt = dmp.duration / dmp.n_steps
    if isinstance(feature, fp.GaussianSums):
        differences = x[:, None, None] - feature.means
        squares = np.einsum(
            "tfgi,fgij,tfgj->tfg", differences, np.linalg.inv(feature.covariances), differences
        )
        return dt * (feature.amplitudes * np.exp(-squares / 2)).sum(axis=2)
    if isinstance(feature, fp.Obstacles):
        z = signed_distances(feature, x) / (feature.margin or dmp.scale / 20)
        return np.where(z > 0, np.exp(-np.abs(z)), 1 - z).sum(axis=1, keepdims=True) / dmp.n_steps
    return dt * ((v if feature.of == "velocity" else a) ** 2).sum(axis=1, keepdims=True)


def compute_projections(problem):
    inverse = np.linalg.inv(problem.R)
    return [np.outer(inverse @ g, g) / (g @ inverse @ g) for g in compute_bases(problem.policy)[1]]


def compute_step_costs(problem, theta, epsilon=None):
    """Features (N, F), known state costs (N + 1,) with the terminal one last, control costs (N,)."""
    dmp = problem.policy
    R = problem.R
    n = dmp.n_steps
    theta = theta.reshape(len(dmp.start), -1)
    epsilon = np.zeros((n, *theta.shape)) if epsilon is None else epsilon
    x, v, a = simulate_rollout(problem, theta, epsilon)
    features = np.hstack(
        [compute_step_features(f, dmp, x[:n], v[:n], a[:n]) for f in problem.features]
    )
    state = np.zeros(n + 1)
    control = np.zeros(n)
    terminal_errors = np.array(
        [((x[n:] - dmp.goal) ** 2).sum(axis=1).mean(), (v[n:] ** 2).sum(axis=1).mean()]
    )
    state[n] = problem.terminal_cost @ terminal_errors
    for time, point, weight in problem.via_points:
        step = round(time / dmp.duration * n)
        state[step] += weight * ((x[step] - point) ** 2).sum()
    for t, M in enumerate(compute_projections(problem)[:n]):
        if problem.control_cost == "acceleration":
            control[t] = 0.5 * R[0, 0] * (a[t] ** 2).sum() * dmp.duration / n
        else:
            noisy = (theta if problem.control_cost == "parameters" else theta @ M.T) + epsilon[
                t
            ] @ M.T
            control[t] = 0.5 * np.einsum("di,ij,dj->", noisy, R, noisy) / n
    return features, state, control


def cost(problem, theta, weights):
    features, state, control = compute_step_costs(problem, theta)
    return features.sum(axis=0) @ weights + state.sum() + control.sum()


def compute_cost_to_go(problem, theta, epsilon, weights, own_control):
    """Eq. 6."""
    features, state, control = compute_step_costs(problem, theta, epsilon)
    first = 0 if own_control else 1
    steps = range(len(control))
    return np.array(
        [
            (features[i:] @ weights).sum() + state[i:].sum() + control[i + first :].sum()
            for i in steps
        ]
    )


def draw_pi2_noise(problem, covariance, noise_on, seed, iteration, sample):
    """ε (N, D, B), with the gᵀε that the kernels draw."""
    dmp = problem.policy
    psi, g = (table[: dmp.n_steps] for table in compute_bases(dmp))
    width = len(dmp.start)
    epsilon = np.zeros((dmp.n_steps, len(dmp.start), dmp.n_basis))
    draws = generate_normals(
        seed, iteration, sample, width * max(dmp.n_steps, dmp.n_basis)
    ).reshape(-1, width)
    for t in range(dmp.n_steps):
        if noise_on == "all":
            epsilon[t] = np.outer(draws[t], covariance @ g[t] / np.sqrt(g[t] @ covariance @ g[t]))
        else:
            b = psi[t].argmax()
            epsilon[t, :, b] = draws[b] * np.sqrt(covariance[b, b])
    return epsilon


def compute_pi2_update(
    problem, theta, epsilons, weights, temperature, own_control, n_pilot_samples=None
):
    """Eq. 7 with the time average. Returns the new θ and each sample's total cost."""
    n = problem.policy.n_steps
    costs = np.array(
        [compute_cost_to_go(problem, theta, e, weights, own_control) for e in epsilons]
    )
    inverse_temperature = (
        1 / temperature if temperature else 10 / np.ptp(costs[:n_pilot_samples], axis=0)
    )
    P = np.exp(-inverse_temperature * (costs - costs.min(axis=0)))
    P /= P.sum(axis=0)
    updates = np.einsum("kt,tij,ktdj->tdi", P, compute_projections(problem)[:n], epsilons)
    time_weights = compute_bases(problem.policy)[0][:n] * (n - np.arange(n))[:, None]
    return theta + (
        np.einsum("tb,tdb->db", time_weights, updates) / time_weights.sum(axis=0)
    ).ravel(), costs[:, 0]


def quadratic_minimum(function, size, step=100.0):
    """The minimiser of a function that is known to be quadratic."""
    axes = step * np.eye(size)
    origin_value = function(np.zeros(size))
    axis_values = np.array([function(axis) for axis in axes])
    hessian = (
        np.array([[function(a + b) for a in axes] for b in axes])
        - axis_values
        - axis_values[:, None]
        + origin_value
    )
    return -step * np.linalg.solve(hessian, axis_values - origin_value - hessian.diagonal() / 2)
