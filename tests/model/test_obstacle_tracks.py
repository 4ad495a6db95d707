"""Moving obstacles on long segments, and on clocks of any unit and offset."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp


def build_track(end_time):
    """A disc that moves at unit speed, and crosses the x axis at time 1."""
    return fp.Obstacles([[[0.5, 1]], [[0.5, 1 - end_time]]], radii=0.1, times=[0, end_time])


@pytest.mark.parametrize("end_time", [10, 3600, 1e7])
def test_plan_is_independent_of_track_duration(end_time):
    dmp = fp.DMP([0, 0], [1, 0], duration=2, pinned=True)
    expected = fp.solve(fp.Problem(dmp, build_track(2)), [100])
    plan = fp.solve(fp.Problem(dmp, build_track(end_time)), [100])
    assert_allclose(plan.path, expected.path, atol=1e-4)
    straight = np.linspace([0, 0], [1, 0], 101)
    assert build_track(end_time).clearance(straight, plan.times) == pytest.approx(-0.1)


@given(st.floats(-6, 6), st.floats(0.5, 7), st.sampled_from([0, -50.3, 1.7e9]))
def test_interpolated_centres_are_invariant_to_time_unit_and_offset(log_unit, log_duration, offset):
    unit = 10**log_unit
    duration = 10**log_duration
    track_times = np.array([0.5, duration])
    track = fp.Obstacles(track_times[:, None, None], radii=1, times=unit * (track_times + offset))
    times = np.linspace(0, 2, 21)
    expected = np.where(times >= 0.5, times, np.nan)
    assert_allclose(
        track.interpolate_centres(unit * (times + offset))[:, 0, 0], expected, atol=1e-5
    )


def test_unix_timestamp_rounding_preserves_track_endpoints():
    start_time = 1.7e9 + 0.1
    track_times = 1.7e9 + np.array([0.1, 0.4, 0.7, 1.0])
    track = fp.Obstacles(np.reshape([np.nan, 1, 2, np.nan], (4, 1, 1)), radii=1, times=track_times)
    centres = track.restrict_to_interval(start_time, 0.9).interpolate_centres(
        np.linspace(0, 0.9, 10)
    )
    assert_array_equal(np.flatnonzero(np.isfinite(centres)), [3, 4, 5, 6])
