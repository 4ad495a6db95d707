"""A link column's unit and offset do not affect a route fit."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastpirl as fp

SCALES = st.floats(-6, 6).map(lambda power: 10**power)
OFFSETS = st.sampled_from([0, -1e3, 2e3, 1e5])


@settings(max_examples=15)
@given(st.integers(0, 999), SCALES, OFFSETS, SCALES, OFFSETS, st.sampled_from([False, False, 0.3]))
def test_fit_is_invariant_to_column_scales_and_offsets(
    examples, seed, toll_scale, toll_offset, grade_scale, grade_offset, turn_effects
):
    rng = np.random.default_rng(seed)
    links = pd.read_csv(examples / "town/links.csv")
    nodes = pd.read_csv(examples / "town/nodes.csv")
    links = links.assign(toll=rng.random(len(links)), grade=rng.random(len(links)))
    transformed_links = links.assign(
        toll=(links.toll + toll_offset) * toll_scale,
        grade=(links.grade + grade_offset) * grade_scale,
    )
    network, transformed = (
        fp.roads.Network.from_tables(table, nodes, per_link=["toll"], per_km=["grade"])
        for table in (links, transformed_links)
    )
    weights = [4 if name.startswith("km") else 1 for name in network.names]
    trips = fp.roads.sample(network, weights, *rng.integers(len(links), size=(2, 150)), seed=seed)
    expected = fp.roads.learn(network, trips, turn_effects=turn_effects)
    fit = fp.roads.learn(transformed, trips, turn_effects=turn_effects)
    assert fit.converged and expected.converged
    assert fit.unidentified == expected.unidentified
    for name, scale in (("toll", toll_scale), ("km × grade", grade_scale), ("left", 1)):
        index = fit.names.index(name)
        stderr = expected.stderr[index]
        assert scale * fit.weights[index] == pytest.approx(expected.weights[index], abs=stderr / 50)
        assert scale * fit.stderr[index] == pytest.approx(stderr, rel=0.02)
    assert_allclose(fit.turn_costs, expected.turn_costs, atol=0.02)
    assert fit.trips_log_likelihood == pytest.approx(expected.trips_log_likelihood, abs=0.05)
