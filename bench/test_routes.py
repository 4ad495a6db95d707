"""Route gradients and fits, against SciPy's sparse LU. A grid is named by its junctions per side."""

from functools import cache, lru_cache, partial
from pkgutil import resolve_name

import numpy as np
import pytest
import scipy.sparse as sp
from peers.scipy_sparse import compute_route_counts
from scipy.sparse.csgraph import connected_components
from street_grids import street_grid
from support import EXAMPLES, SEED, compare_with, get_dataset_directory, parametrize_sizes

import fastpirl as fp

N_TRIPS = 2000
MAX_SCIPY_SECONDS = 10
parametrize_trips = parametrize_sizes("n_trips", [100, 1000], [10_000])
parametrize_networks = parametrize_sizes(
    "network_name", ["town", "grid50"], ["grid120", "grid274", "toulouse"]
)


def load_network(name):
    if name == "town":
        return fp.read_network(EXAMPLES / "town/links.csv", EXAMPLES / "town/nodes.csv")
    if name == "toulouse":
        directory = get_dataset_directory(name)
        return fp.read_network(directory / "links.csv.gz", directory / "nodes.csv.gz")
    return street_grid(int(name.removeprefix("grid")))


@cache
def sample_town_trips(n_trips):
    """The town, the fit to its example trips, and `n_trips` trips sampled from that fit."""
    network = load_network("town")
    fit = fp.roads.learn(network, fp.read_trips(EXAMPLES / "town/trips.csv", network))
    pairs = np.random.default_rng(SEED).integers(network.n_links, size=(2, n_trips))
    return network, fit, fit.sample(*pairs)


def build_town_gradient_jobs(n_trips):
    """fastpirl's job and SciPy's, after a check that their turn counts agree."""
    network, fit, trips = sample_town_trips(n_trips)
    pairs = np.array([(trip[0], trip[-1]) for trip in trips]).T
    job = partial(fp.roads.expected_counts, network, fit.weights, *pairs)
    peer_job = partial(
        compute_route_counts, network.from_link, network.to_link, fit.turn_costs, *pairs
    )
    assert np.allclose(job(), peer_job()[1], atol=1e-6)
    return job, peer_job


@pytest.mark.table
@compare_with("scipy")
@parametrize_trips
def test_town_gradient(measure, implementation, n_trips):
    job, peer_job = build_town_gradient_jobs(n_trips)
    measure = partial(measure, operation="route gradient, small town", size=f"{n_trips:,} trips")
    if implementation == "fastpirl":
        measure(job, work=n_trips)
    else:
        measure(peer_job, label="SciPy")


@pytest.mark.table
@compare_with("scipy")
@parametrize_trips
def test_town_learn(measure, implementation, n_trips):
    network, _, trips = sample_town_trips(n_trips)
    job = partial(fp.roads.learn, network, trips)
    measure = partial(measure, operation="routes learn", size=f"{n_trips:,} trips")
    if implementation == "fastpirl":
        measure(job, work=n_trips)
    else:
        measure(
            build_town_gradient_jobs(n_trips)[1],
            label="SciPy (a gradient an iteration)",
            work_fraction=1 / job().n_iterations,
        )


@lru_cache(1)
def build_scene(network_name):
    """A network, turn costs at which SciPy does not underflow, its largest strong component, origins."""
    network = load_network(network_name)
    rng = np.random.default_rng(0)
    from_link = network.from_link
    costs = np.log(np.bincount(from_link)[from_link]) + 0.2 * rng.random(len(from_link))
    graph = sp.csr_array(
        (np.ones(len(from_link)), (from_link, network.to_link)), (network.n_links,) * 2
    )
    components = connected_components(graph, connection="strong")[1]
    links = rng.permutation(np.flatnonzero(components == np.bincount(components).argmax()))
    return network, costs, links, rng.choice(links, N_TRIPS)


def compute_counts(network, costs, origins, destinations):
    weights = np.zeros(len(network.names))
    return fp.roads.expected_counts(network, weights, origins, destinations, effects=costs)


def time_call(clock, function, *args):
    start_time = clock()
    function(*args)
    return clock() - start_time


@pytest.fixture
def clock(request):
    """The function that --benchmark-timer names."""
    return resolve_name(request.config.getoption("benchmark_timer"))


@compare_with("scipy")
@parametrize_sizes("n_destinations", [30], [300, 2000])
@parametrize_networks
def test_network_gradient(measure, clock, implementation, network_name, n_destinations):
    network, costs, links, origins = build_scene(network_name)
    if network_name == "town" and n_destinations > 300:
        pytest.skip(f"the town has {len(links)} links, so the case of 300 destinations uses all")
    n_destinations = min(n_destinations, len(links))
    measure = partial(
        measure,
        operation=f"route gradient, {network_name}",
        size=f"{n_destinations:,} destinations",
    )

    def select_destinations(count):
        return np.resize(links[:count], N_TRIPS)

    destinations = select_destinations(n_destinations)
    if implementation == "fastpirl":
        measure(partial(compute_counts, network, costs, origins, destinations))
        return
    run_scipy = partial(compute_route_counts, network.from_link, network.to_link, costs, origins)
    expected = run_scipy(select_destinations(30))[1]
    assert np.allclose(
        compute_counts(network, costs, origins, select_destinations(30)), expected, atol=1e-6
    )

    def time_scipy():
        """SciPy's time, extrapolated from 1 and 30 destinations if it exceeds MAX_SCIPY_SECONDS."""
        one, thirty = (time_call(clock, run_scipy, select_destinations(n)) for n in (1, 30))
        estimate = one + (thirty - one) * (n_destinations - 1) / 29
        return (
            estimate if estimate > MAX_SCIPY_SECONDS else time_call(clock, run_scipy, destinations)
        )

    measure(time_scipy, label="SciPy", rounds=3, warmup=False, self_timed=True)


@compare_with()
@parametrize_networks
def test_first_gradient(measure, clock, network_name):
    """The first call on a network, which includes its fill-reducing ordering."""
    _, costs, links, origins = build_scene(network_name)
    destinations = np.resize(links[:30], N_TRIPS)
    measure(
        lambda: time_call(
            clock, compute_counts, load_network(network_name), costs, origins, destinations
        ),
        f"first route gradient, {network_name}",
        "30 destinations",
        rounds=2,
        self_timed=True,
    )


@pytest.mark.large
@compare_with("fastpirl-gradient")
@parametrize_networks
def test_flows(measure, implementation, network_name):
    """Flows for weighted pairs, against the gradient for as many trips. This uses internals."""
    od_pairs = pytest.importorskip("fastpirl.roads.od_pairs")
    network, costs, links, _ = build_scene(network_name)
    rng = np.random.default_rng(0)
    pairs = rng.choice(links[:600], (2, 100_000))
    demand = [rng.random(100_000)] if implementation == "fastpirl" else []

    def compute_flows():
        return od_pairs.OriginDestinationPairs(network, *pairs, *demand).compute_log_partition(
            costs, True
        )

    measure(compute_flows, f"flows, {network_name}", "100,000 pairs", label="a gradient", rounds=2)
