"""The formats of pose trackers, OpenSim, LeRobot and pandas, each written from a known path."""

import tomllib
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from packaging.requirements import Requirement

import fastpirl as fp

ROW_COUNT = 40
RATE = 20
FRAMES = np.arange(ROW_COUNT)
TIMES = FRAMES / RATE
PATH = np.column_stack([100 + 60 * TIMES, 200 + 40 * np.sin(TIMES)]).round(3)
X = PATH[:, 0]
Y = PATH[:, 1]
IS_OCCLUDED = (FRAMES >= 10) & (FRAMES < 18)
LIKELIHOODS = np.where(IS_OCCLUDED, 0.002, 0.99)
MASKED_PATH = np.where(IS_OCCLUDED[:, None], np.nan, PATH)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def write_text(directory, text, name="table.csv"):
    (directory / name).write_text(text, encoding="utf-8")
    return directory / name


def build_deeplabcut_frame(likelihoods, individuals=()):
    """`likelihoods` maps each body part to its column. Occluded frames are 60 px off."""
    levels = {"scorer": ["model"], "individuals": individuals, "bodyparts": list(likelihoods)}
    levels = {name: values for name, values in levels.items() if values}
    columns = pd.MultiIndex.from_product(
        [*levels.values(), ["x", "y", "likelihood"]], names=[*levels, "coords"]
    )
    blocks = [np.c_[PATH + 60 * (values[:, None] < 0.5), values] for values in likelihoods.values()]
    return pd.DataFrame(np.hstack(blocks * (len(individuals) or 1)), columns=columns)


def test_deeplabcut_low_likelihood_is_missing_and_first_column_counts_frames(tmp_path):
    is_retained = FRAMES != 30
    build_deeplabcut_frame({"paw": LIKELIHOODS})[is_retained].to_csv(tmp_path / "paw.csv")
    with pytest.warns(UserWarning, match="8 rows are below min_confidence=0.5 in 'likelihood'"):
        (demo,) = fp.read_demos(tmp_path / "paw.csv", rate=RATE)
    assert_array_equal(demo.positions, MASKED_PATH[is_retained])
    assert_allclose(demo.times, TIMES[is_retained])
    with pytest.raises(ValueError, match=r"is a counter.*rate="):
        fp.read_demos(tmp_path / "paw.csv")
    (demo,) = fp.read_demos(tmp_path / "paw.csv", rate=RATE, coordinates=["paw"], min_confidence=0)
    assert_array_equal(demo.positions, (PATH + 60 * IS_OCCLUDED[:, None])[is_retained])


@pytest.mark.parametrize("is_file", [True, False])
@pytest.mark.parametrize("individuals", [(), ("mouse1", "mouse2")])
def test_deeplabcut_likelihood_masks_only_its_body_part(tmp_path, is_file, individuals):
    frame = build_deeplabcut_frame(
        {"paw": LIKELIHOODS, "left_paw": np.ones(ROW_COUNT)}, individuals
    )
    frame.to_csv(tmp_path / "pose.csv")
    (demo,) = fp.read_demos(tmp_path / "pose.csv" if is_file else frame, rate=RATE)
    assert_array_equal(demo.positions, np.hstack([MASKED_PATH, PATH] * (len(individuals) or 1)))


@pytest.mark.parametrize(
    "names",
    [
        "x y confidence",
        "x y detection_score",
        "nose.x nose.y nose.score",
        "nose_x nose_y nose_visibility",
        "x_3 y_3 score_3",
        "noseX noseY noseConfidence",
        "x_nose y_nose likelihood_nose",
    ],
)
def test_confidence_columns_of_other_trackers_mask_rows(names):
    columns = dict(zip(names.split(), (X, Y, LIKELIHOODS), strict=True))
    frame = pd.DataFrame({"t": TIMES} | columns)
    assert_array_equal(fp.read_demos(frame)[0].positions, MASKED_PATH)
    (demo,) = fp.read_demos(frame, coordinates=names.split()[:2])
    assert_array_equal(demo.positions, MASKED_PATH)


def test_confidence_on_another_scale_is_not_compared_with_the_default():
    frame = pd.DataFrame({"t": TIMES, "x": X, "y": Y})
    percent = frame.assign(confidence=np.where(IS_OCCLUDED, 2, 99))
    with pytest.raises(ValueError, match=r"'confidence' reaches 99, but min_confidence=0\.5"):
        fp.read_demos(percent)
    assert_array_equal(fp.read_demos(percent, min_confidence=50)[0].positions, MASKED_PATH)
    for unrelated in ({"score": FRAMES // 10 * 100}, {"conf": -1}, {"confidence": 95}):
        assert_array_equal(fp.read_demos(frame.assign(**unrelated))[0].positions, PATH)
    with pytest.raises(ValueError, match="every value of 'likelihood' is below"):
        fp.read_demos(frame.assign(likelihood=0.1))
    with pytest.raises(ValueError, match="min_confidence must be"):
        fp.read_demos(frame, min_confidence=-1)


def test_min_confidence_on_the_command_line(tmp_path, command):
    build_deeplabcut_frame({"paw": LIKELIHOODS}).to_csv(tmp_path / "paw.csv")
    learn = ["learn", tmp_path / "paw.csv", "--rate", RATE, "--out", tmp_path / "cost.h5"]
    assert command(*learn)[0] == 0
    plan = fp.load(tmp_path / "cost.h5").plan(PATH[0], PATH[-1])
    assert_allclose(plan.as_demo().at(TIMES / TIMES[-1]), PATH, atol=2)
    status, _, errors = command(*learn, "--overwrite", "--min-confidence", 0.995)
    assert status == 1 and "below min_confidence=0.995" in errors


@pytest.mark.parametrize("trailing", ["", "\t"])
def test_trc_times_and_marker_names_are_read(tmp_path, trailing):
    elbow = np.c_[PATH, TIMES]
    wrist = np.c_[MASKED_PATH, 2 * TIMES]
    header = (
        "PathFileType\t4\t(X/Y/Z)\treach.trc\nDataRate\tCameraRate\tNumFrames\tNumMarkers\tUnits\n"
        f"20\t20\t40\t2\tmm\nFrame#\tTime\tR.Elbow\t\t\tright wrist{trailing * 3}\n"
        f"\t\tX1\tY1\tZ1\tX2\tY2\tZ2{trailing}\n\n"
    )
    rows = pd.DataFrame(np.c_[FRAMES + 1, TIMES, elbow, wrist])
    body = rows.to_csv(sep="\t", header=False, index=False, lineterminator=trailing + "\n")
    path = write_text(tmp_path, header + body, "reach.trc")
    (demo,) = fp.read_demos(path)
    assert demo.coordinates[2:4] == ("R.Elbow Z", "right wrist X")
    assert_array_equal(demo.positions, np.hstack([elbow, wrist]))
    assert_array_equal(demo.times, TIMES)
    for coordinates in (["X2", "Y2", "Z2"], ["right wrist"], ["wrist X", "right wrist Y", 7]):
        (demo,) = fp.read_demos(path, coordinates=coordinates)
        assert_array_equal(demo.positions, wrist)
        assert_array_equal(demo.times, TIMES)


def test_time_in_the_upper_header_row_names_the_time_column(tmp_path):
    body = pd.DataFrame(np.c_[TIMES, PATH, 2 * PATH]).to_csv(header=False, index=False)
    path = write_text(tmp_path, "Time,elbow,,wrist,\n,X,Y,X,Y\n" + body)
    (demo,) = fp.read_demos(path, coordinates=["wrist X", "wrist Y"])
    assert_array_equal(demo.positions, 2 * PATH)
    assert_array_equal(demo.times, TIMES)


def build_lerobot_frame():
    return pd.DataFrame(
        {
            "action": list(PATH + 1),
            "observation.state": list(PATH),
            "observation.image": [{"bytes": b"\x89PNG", "path": "frame.png"}] * ROW_COUNT,
            "timestamp": TIMES % 1,
            "frame_index": FRAMES % RATE,
            "episode_index": FRAMES // RATE,
            "index": FRAMES,
            "next.reward": np.sin(TIMES),
            "task_index": 0,
        }
    )


@pytest.mark.parametrize(
    ("coordinates", "expected"),
    [
        (None, PATH),
        (["observation.state"], PATH),
        (["observation.state_1", 0], np.c_[Y, PATH + 1]),
    ],
)
def test_lerobot_list_columns_are_coordinates_by_episode(tmp_path, coordinates, expected):
    build_lerobot_frame().to_parquet(tmp_path / "episodes.parquet")
    demos = fp.read_demos(tmp_path / "episodes.parquet", coordinates=coordinates)
    assert [demo.name for demo in demos] == ["0", "1"]
    assert_array_equal([demo.positions for demo in demos], np.split(expected, 2))
    assert_allclose(demos[1].times, TIMES[:RATE], atol=1e-12)


def test_list_columns_with_nulls_and_unequal_lengths():
    cells = [
        None if is_occluded else point
        for point, is_occluded in zip(PATH.tolist(), IS_OCCLUDED, strict=True)
    ]
    frame = pd.DataFrame({"t": [[t] for t in TIMES], "state": cells, "tags": [["a"]] * ROW_COUNT})
    (demo,) = fp.read_demos(frame)
    assert demo.coordinates == ("state_0", "state_1")
    assert_array_equal(demo.positions, MASKED_PATH)
    assert_array_equal(demo.times, TIMES)
    with pytest.raises(ValueError, match="'state' holds lists"):
        fp.read_demos(frame, time="state")
    ragged = frame.assign(contacts=[[1.0] * (2 + (k == 4)) for k in FRAMES])
    with pytest.raises(ValueError, match="row 5: 'contacts' has 3 elements"):
        fp.read_demos(ragged)
    assert_array_equal(fp.read_demos(ragged, coordinates=["state"])[0].positions, MASKED_PATH)


@pytest.mark.parametrize(
    "names", ["length width", "Length(m) Width(m) Height(m)", "v_Length v_Width", "size_x mass"]
)
def test_constant_body_dimensions_are_left_out_with_a_warning(names):
    tracks = FRAMES // RATE
    frame = pd.DataFrame({"track_id": tracks, "t": TIMES, "x": X, "y": Y})
    frame[names.split()] = np.outer(4.5 + tracks, np.ones(len(names.split())))
    with pytest.warns(UserWarning, match="left out the columns") as caught:
        demos = fp.read_demos(frame)
    assert all(repr(name) in str(caught[0].message) for name in names.split())
    assert_array_equal(np.vstack([demo.positions for demo in demos]), PATH)


def test_constant_coordinates_and_varying_dimensions_are_kept():
    columns = {"x": X, "z": 0.0, "height": 1.5, "elbow": 0.3, "gripper_width": 0.08, "length": Y}
    with warnings.catch_warnings(action="error"):
        (demo,) = fp.read_demos(pd.DataFrame({"t": TIMES} | columns))
    assert demo.coordinates == tuple(columns)
    frame = pd.DataFrame({"t": TIMES, "x": X, "width": 1.8})
    assert fp.read_demos(frame, coordinates=["x", "width"])[0].coordinates == ("x", "width")


START = pd.Timestamp("2024-01-31 23:59:59")
TIME_FORMATTERS = {
    "pandas timedelta": lambda offset: str(offset),
    "negative timedelta": lambda offset: str(offset - pd.Timedelta(seconds=1)),
    "Python timedelta": lambda offset: str(timedelta(seconds=86399) + offset.to_pytimedelta()),
    "ISO duration": lambda offset: offset.isoformat(),
    "UTC suffix": lambda offset: f"{START + offset} UTC",
    "offset and UTC suffix": lambda offset: f"{START + offset} +0000 UTC",
    "basic": lambda offset: f"{START + offset:%Y%m%dT%H%M%S.%f}",
    "basic with Z": lambda offset: f"{START + offset:%Y%m%dT%H%M%S.%f}Z",
    "basic with offset": lambda offset: f"{START + offset:%Y%m%dT%H%M%S.%f}+0100",
}


@pytest.mark.parametrize("time_format", TIME_FORMATTERS)
@given(st.lists(st.integers(1, 10**8), min_size=1, max_size=4))
def test_text_times_are_read_as_seconds(time_format, step_milliseconds):
    milliseconds = np.cumsum([0, *step_milliseconds])
    timestamps = [
        TIME_FORMATTERS[time_format](pd.Timedelta(milliseconds=ms)) for ms in milliseconds
    ]
    (demo,) = fp.read_demos(pd.DataFrame({"t": timestamps, "x": X[: len(timestamps)]}))
    assert_allclose(demo.times - demo.times[0], milliseconds / 1000, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("timestamps", "message"),
    [
        (["20240131T100000Z", "20240131T100001"], "row 3: some times have a time zone"),
        (["2024-01-31 10:00:00 CET", "2024-01-31 10:00:01 CET"], "row 2: .* is not a time"),
        (["20240131100059", "20240131100100"], "may be a date; write it as 20240131T100059"),
    ],
)
def test_ambiguous_dates_are_rejected(tmp_path, timestamps, message):
    with pytest.raises(ValueError, match=message):
        fp.read_demos(write_text(tmp_path, "t,x\n{},1\n{},2\n".format(*timestamps)))


@pytest.mark.parametrize("name", ["frame_idx", "video_frame"])
def test_rate_uses_a_frame_counter_with_skipped_frames(name):
    frame = pd.DataFrame({name: FRAMES, "x": X, "y": Y})[~IS_OCCLUDED]
    (demo,) = fp.read_demos(frame, rate=RATE, coordinates=["x", "y"])
    assert_allclose(demo.times, TIMES[~IS_OCCLUDED])


def test_probable_time_or_demo_column_raises_with_explicit_coordinates():
    frame = pd.DataFrame({"x": X, "y": Y})
    with pytest.raises(ValueError, match="time='sim_time'"):
        fp.read_demos(frame.assign(sim_time=TIMES), coordinates=["x", "y"])
    with pytest.raises(ValueError, match="demo='subject'"):
        fp.read_demos(frame.assign(subject=FRAMES // RATE), coordinates=["x", "y"])


def test_conflicting_units_are_rejected(tmp_path, command):
    with pytest.raises(ValueError, match="'radius' is in cm, but 'x' is in m"):
        fp.read_obstacles(write_text(tmp_path, "x,y,radius\nm,m,cm\n1,2,30\n"))
    metres = write_text(tmp_path, "t,x,y\ns,m,m\n0,0,0\n1,1,1\n", "a.csv")
    millimetres = write_text(tmp_path, "t,x,y\ns,mm,mm\n0,0,0\n1,1000,1000\n", "b.csv")
    with pytest.raises(ValueError, match=r"b\.csv has 'x' in mm, but the first demos have it in m"):
        fp.read_demos([metres, millimetres])
    obstacles = write_text(tmp_path, "x,y,radius\nm,m,m\n1,2,3\n")
    status, _, errors = command(
        "learn", millimetres, "--obstacles", obstacles, "--out", tmp_path / "cost.h5"
    )
    assert status == 1 and "has 'x' in m, but the first demos have it in mm" in errors


def test_zero_padded_numbers_are_exact_in_every_allowed_pandas(tmp_path):
    text = "t,x\n0,00000000000000.09983342\n1,0.00000000000000000009983342\n"
    (demo,) = fp.read_demos(write_text(tmp_path, text))
    assert demo.positions[:, 0].tolist() == [0.09983342, 9.983342e-20]
    project = tomllib.loads((Path(fp.__file__).parent.parent / "pyproject.toml").read_text())
    requirements = map(Requirement, project["project"]["dependencies"])
    (specifier,) = [entry.specifier for entry in requirements if entry.name == "pandas"]
    # These versions truncate both numbers.
    assert not list(specifier.filter(["2.2.3", "2.3.3", "3.0.6"]))


def test_no_row_is_lost_below_blank_lines_with_doubled_carriage_returns(tmp_path):
    (tmp_path / "log.tsv").write_bytes(
        b"\r\r\n".join([b"", b"", b"t\tx", b"0\t1", b"1\t3", b"2\t5"])
    )
    assert fp.read_demos(tmp_path / "log.tsv")[0].positions.tolist() == [[1], [3], [5]]
