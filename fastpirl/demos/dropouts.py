"""Detection of rows in which a sensor lost tracking and wrote a sentinel such as 0 or −9999."""

from dataclasses import replace

import numpy as np

from ..core.arrays import Array
from ..diagnostics import outliers
from .demo import Demo

# A jump is a step above this ratio to the median non-zero step, and above this fraction of the range
# between the 10th and 90th percentiles of the distinct values.
JUMP_THRESHOLD = outliers.Threshold(20.0)
MIN_JUMP_FRACTION = 0.25
# A constant run that does not return, as at a demo's end, is a dropout only if its jump exceeds this
# multiple of the main run's range.
MIN_TERMINAL_JUMP_RATIO = 3


def _find_jumps(values: Array) -> Array:
    """The indices i at which the step from `values[i]` to `values[i + 1]` is an outlier."""
    steps = np.abs(np.diff(values))
    # Jumps are normal in a piecewise constant column, such as a gripper's.
    if np.count_nonzero(steps) <= max(5, len(steps) / 4):
        return np.zeros(0, int)
    min_jump = MIN_JUMP_FRACTION * np.ptp(np.quantile(np.unique(values), [0.1, 0.9]))
    min_median = min_jump / JUMP_THRESHOLD.min_ratio
    ratios = outliers.compute_median_ratios(steps, steps[steps > 0], min_median)
    return np.flatnonzero(outliers.compute_outlier_mask(ratios, JUMP_THRESHOLD))


def _detect_dropouts(values: Array, jumps: Array) -> Array:
    """A mask of the `values` in runs between `jumps` that leave and return, or are constant and far off."""
    runs = np.split(np.arange(len(values)), jumps + 1)
    main_index = int(
        np.argmax([len(np.unique(values[run])) + len(run) / len(values) for run in runs])
    )
    is_dropout = np.zeros(len(values), bool)
    for side in (runs[main_index + 1 :], [run[::-1] for run in runs[:main_index][::-1]]):
        last_valid = values[
            runs[main_index][-1 if side and side[0][0] > runs[main_index][0] else 0]
        ]
        for run, next_run in zip(side, [*side[1:], None], strict=False):
            jump_size = abs(values[run[0]] - last_valid)
            is_constant = np.ptp(values[run]) == 0
            does_return = (
                next_run is not None and abs(values[next_run[0]] - last_valid) < jump_size / 2
            )
            if (does_return and (is_constant or len(run) < 4)) or (
                is_constant
                and jump_size > MIN_TERMINAL_JUMP_RATIO * np.ptp(values[runs[main_index]])
            ):
                is_dropout[run] = True
            else:
                last_valid = values[run[-1]]
    return is_dropout


def mask_dropouts(demo: Demo) -> tuple[Demo, int]:
    """The demo with NaN in its dropout rows, and the number of those rows."""
    if demo.theta is not None or len(demo.positions) < 7:
        return demo, 0
    steps = np.abs(np.diff(demo.positions, axis=0))
    is_dropout = np.zeros(len(demo.positions), bool)
    # A vectorised shortcut for the usual column, which has no jump. It is false for a column with NaN.
    median_steps = np.sort(steps, axis=0)[len(steps) // 2]
    is_continuous = steps.max(axis=0) <= JUMP_THRESHOLD.min_ratio * median_steps
    for column in demo.positions.T[~is_continuous]:
        rows = np.flatnonzero(~np.isnan(column))
        values = column[rows]
        if len(jumps := _find_jumps(values)):
            is_dropout[rows] |= _detect_dropouts(values, jumps)
    if not is_dropout.any():
        return demo, 0
    return replace(demo, positions=np.where(is_dropout[:, None], np.nan, demo.positions)), int(
        is_dropout.sum()
    )


def trim_incomplete_rows(demo: Demo) -> Demo:
    """The demo from its first to its last row without NaN, which a pinned policy takes as its endpoints."""
    complete_rows = np.flatnonzero(~np.isnan(demo.positions).any(axis=1))
    if len(complete_rows) < 2:
        raise ValueError(
            f"demo {demo.name} needs two rows with every coordinate for its start and goal, "
            f"got {len(complete_rows)}"
        )
    rows = slice(complete_rows[0], complete_rows[-1] + 1)
    if rows == slice(0, len(demo.positions)):
        return demo
    return replace(
        demo, positions=demo.positions[rows], times=None if demo.times is None else demo.times[rows]
    )
