"""The sparse factorisation of I − M, against dense references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from street_grids import street_grid

import fastpirl as fp
from fastpirl.estimators.feasibility import DivergenceError
from fastpirl.roads import factorization, ordering
from fastpirl.roads.factorization import NumericFactorization, SymbolicFactorization
from fastpirl.roads.od_pairs import OriginDestinationPairs

ORDERS = {
    "degree": lambda *turns, geometry: ordering.order_by_minimum_degree(*turns),
    "dissection": ordering.order_by_nested_dissection,
    "random": lambda *turns, geometry: np.random.default_rng(0).permutation(turns[2]),
}


def build_structure(network, order):
    turns = network.from_link, network.to_link
    positions = ORDERS[order](*turns, network.n_links, geometry=network.geometry)
    assert_array_equal(np.sort(positions), np.arange(network.n_links))
    return SymbolicFactorization(*turns, positions, factorization.MAX_ELIMINATION_STEPS)


def compute_dense_log_inverse(network, costs):
    """ln G by dense Gauss-Jordan elimination in logarithms, which cannot underflow."""
    log_entries = np.full((network.n_links,) * 2, -np.inf)
    log_entries[network.from_link, network.to_link] = -costs
    for k in range(len(log_entries)):
        log_entries = np.logaddexp(
            log_entries, log_entries[:, [k]] + log_entries[k] - np.log1p(-np.exp(log_entries[k, k]))
        )
    np.fill_diagonal(log_entries, np.logaddexp(log_entries.diagonal(), 0))
    return log_entries


def make_random_network(n):
    """Random turns, including self-loops, with no junction structure, and two isolated links."""
    from_link, to_link = np.nonzero(np.random.default_rng(n).random((n, n)) < 2.5 / n)
    return fp.roads.Network(from_link, to_link, np.ones((len(from_link), 1)), n_links=n + 2)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("scale", [1, 700])
@pytest.mark.parametrize(
    "network",
    [
        street_grid(6),
        street_grid(8, False, missing=0.45),
        make_random_network(3),
        make_random_network(70),
    ],
    ids=["grid", "islands", "tiny", "random"],
)
def test_entries_sums_and_flows_match_a_dense_inverse(network, scale, order):
    rng = np.random.default_rng(1)
    structure = build_structure(network, order)
    costs = scale * (1.4 + rng.random(len(network.to_link)))
    costs[rng.random(len(costs)) < 0.1] = np.inf
    expected = compute_dense_log_inverse(network, costs)
    factors = NumericFactorization(structure, costs)
    origins, destinations = rng.integers(network.n_links, size=(2, 150))
    coefficients = rng.normal(size=150)
    log_entries = factors.compute_log_entries(
        structure.iterate_pair_batches(origins, destinations), coefficients
    )
    assert_allclose(log_entries, expected[origins, destinations], rtol=1e-13, atol=1e-12)
    o, d, coefficients = (
        array[np.isfinite(log_entries)] for array in (origins, destinations, coefficients)
    )
    log_sums_via_turn = (
        expected[o][:, network.from_link] - costs + expected[network.to_link][:, d].T
    )
    flows = coefficients @ np.exp(log_sums_via_turn - expected[o, d][:, None])
    assert_allclose(factors.compute_turn_flows(), flows, atol=1e-12 * scale)
    for to_links, matrix in ((True, expected), (False, expected.T)):
        sums = logsumexp(matrix[:, [0, 2]], axis=1)
        assert_allclose(
            factors.compute_log_sums(np.array([0, 2]), to_links), sums, rtol=1e-13, atol=1e-12
        )


@pytest.mark.parametrize("order", ORDERS)
def test_divergence_begins_at_a_spectral_radius_of_one(order):
    network = street_grid(6)
    adjacency = np.zeros((network.n_links,) * 2)
    adjacency[network.from_link, network.to_link] = 1
    critical_costs = np.full(
        len(network.to_link), np.log(np.abs(np.linalg.eigvals(adjacency)).max())
    )
    structure = build_structure(network, order)
    log_sums = NumericFactorization(structure, critical_costs + 1e-6).compute_log_sums(
        3, to_links=True
    )
    expected = np.linalg.inv(
        np.eye(len(adjacency)) - adjacency * np.exp(-critical_costs[0] - 1e-6)
    )[:, 3]
    assert_allclose(np.exp(log_sums), expected, rtol=1e-7)
    with pytest.raises(DivergenceError):
        NumericFactorization(structure, critical_costs - 1e-6)


def test_flows_are_conserved_where_exp_of_cost_underflows():
    network = street_grid(30)
    rng = np.random.default_rng(0)
    origins, destinations = rng.permutation(network.n_links)[:200].reshape(2, -1)
    demand = rng.random(100)
    costs = rng.uniform(100, 110, len(network.to_link))
    log_z, counts = OriginDestinationPairs(
        network, origins, destinations, demand
    ).compute_log_partition(costs, True)
    assert -np.inf < log_z.min() < -4000

    def compute_net_inflow(heads, tails, coefficients):
        return np.subtract(
            *(np.bincount(links, coefficients, network.n_links) for links in (heads, tails))
        )

    net_inflow = compute_net_inflow(network.to_link, network.from_link, counts)
    assert_allclose(net_inflow, compute_net_inflow(destinations, origins, demand), atol=1e-10)


@pytest.mark.parametrize(
    "options", [{}, {"mapped": False}, {"bearing": 0.4, "missing": 0.05}], ids=str
)
def test_nested_dissection_is_selected_for_a_street_grid(options):
    network = street_grid(40, **options)
    assert network.symbolic_factorization.n_steps < build_structure(network, "degree").n_steps / 3


def test_minimum_degree_is_selected_when_it_takes_fewer_steps():
    network = make_random_network(600)
    steps = network.symbolic_factorization.n_steps
    assert factorization.ACCEPTABLE_STEPS_PER_LINK * network.n_links < steps
    assert (
        steps
        == build_structure(network, "degree").n_steps
        < build_structure(network, "dissection").n_steps
    )


def test_exceeding_max_elimination_steps_raises(monkeypatch):
    monkeypatch.setattr(factorization, "MAX_ELIMINATION_STEPS", 1000)
    with pytest.raises(ValueError, match="too densely connected"):
        fp.roads.log_partition(street_grid(10), [2], 0, 1)
