"""`read_demos` on the file layouts of robots, trackers and spreadsheets, written from a known path."""

import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp
from fastpirl.io.tables.csv_writer import write_table

TIMES = np.arange(41) / 20
XYZ = np.column_stack([TIMES / 2, 0.3 * np.sin(np.pi * TIMES / 2), 0.2 + 0.01 * TIMES**2]).round(6)
WXYZ = np.column_stack([np.cos(TIMES / 4), 0 * TIMES, 0 * TIMES, np.sin(TIMES / 4)]).round(6)
NANOSECONDS = 1_700_000_000 * 10**9 + np.arange(41) * 50_000_000
FRAMES = np.arange(41)
XYZW = WXYZ[:, [1, 2, 3, 0]]


def format_rows(*columns, separator=","):
    columns = [np.broadcast_to(c, 41)[:, None] if np.ndim(c) < 2 else c for c in columns]
    return "".join(separator.join(str(v) for c in columns for v in c[k]) + "\n" for k in range(41))


POSE = [
    f"field.pose.{n}"
    for n in [*(f"position.{c}" for c in "xyz"), *(f"orientation.{c}" for c in "xyzw")]
]
# Each layout's file contents, `coordinates` argument and expected positions.
LAYOUTS = {
    "rostopic": (
        ",".join(["%time,field.header.seq,field.header.stamp,field.header.frame_id", *POSE]) + "\n"
        + format_rows(NANOSECONDS, FRAMES, NANOSECONDS - 1000, "base_link", XYZ, XYZW),
        None,
        np.hstack([XYZ, XYZW]),
    ),
    "TUM": (
        "# ground truth trajectory\n# file: 'reach.bag'\n# timestamp tx ty tz qx qy qz qw\n"
        + format_rows(1305031098.5 + TIMES, XYZ, XYZW, separator=" "),
        None,
        np.hstack([XYZ, XYZW]),
    ),
    "EuRoC": (
        "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []\n"
        + format_rows(NANOSECONDS, XYZ, WXYZ),
        None,
        np.hstack([XYZ, WXYZ]),
    ),
    "Vicon": (
        "\ufeffTrajectories\n20\n,,Ann:WRIST,,,Ann:ELBOW,,,\nFrame,Sub Frame,X,Y,Z,X,Y,Z\n"
        + ",,mm,mm,mm,mm,mm,mm\n"
        + format_rows(FRAMES + 1, 0, XYZ, 2 * XYZ) + "\n",
        ["Ann:WRIST X", "WRIST Y", 4],
        XYZ,
    ),
    "Vicon, one marker": (
        "Trajectories\n20\n,,Ann:WRIST,,\nFrame,Sub Frame,X,Y,Z\n,,mm,mm,mm\n"
        + format_rows(FRAMES + 1, 0, XYZ),
        None,
        XYZ,
    ),
    "OptiTrack": (
        "Format Version,1.23,Take Name,reach,Capture Frame Rate,20.0,Export Frame Rate,20.0\n\n"
        + ",Type" + ",Rigid Body" * 8 + "\n,Name" + ",Tool" * 8 + "\n,ID" + ",3F2A" * 8 + "\n"
        + ",,Rotation,Rotation,Rotation,Rotation,Position,Position,Position,Mean Marker Error\n"
        + "Frame,Time (Seconds),X,Y,Z,W,X,Y,Z,\n" + format_rows(FRAMES, TIMES, XYZW, XYZ, 0.0002),
        ["Position X", "Tool Position Y", "position_z"],
        XYZ,
    ),
    "UR RTDE": (
        "timestamp " + " ".join(f"actual_TCP_pose_{k}" for k in range(6)) + " robot_mode\n"
        + format_rows(8142.25 + TIMES, XYZ, WXYZ[:, 1:], 7, separator=" "),
        [f"actual_TCP_pose_{k}" for k in range(3)],
        XYZ,
    ),
}  # fmt: skip
pytestmark = pytest.mark.filterwarnings("ignore:.*left out the columns")


@pytest.fixture
def write_log(tmp_path):
    def write_file(text):
        (tmp_path / "log.csv").write_text(text, encoding="utf-8")
        return tmp_path / "log.csv"

    return write_file


def assert_expected_demo(demos, positions=XYZ):
    (demo,) = demos
    assert_array_equal(demo.positions, positions)
    assert_allclose(demo.times - demo.times[0], TIMES, atol=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_log_is_read_learned_and_planned(layout, write_log, command, tmp_path):
    text, coordinates, positions = LAYOUTS[layout]
    assert_expected_demo(fp.read_demos(path := write_log(text), coordinates=coordinates), positions)
    coordinate_arguments = ["--coordinates", *coordinates] if coordinates else []
    cost = tmp_path / "cost.h5"
    out = tmp_path / "plan.csv"
    status, output, _ = command("learn", path, *coordinate_arguments, "--out", cost)
    assert status == 0 and "1 demos, 41 rows" in output
    assert ("quaternion" in output) == (positions.shape[1] == 7)
    assert (
        command("plan", cost, "--start", *positions[0], "--goal", *positions[-1], "--out", out)[0]
        == 0
    )
    (plan,) = fp.read_demos(out)
    assert plan.duration == pytest.approx(2)
    assert_allclose(plan.at(TIMES / 2), positions, atol=2e-3)


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        ("# from my tracker log\n" + format_rows(TIMES, XYZ, separator=" "), "header=",
         {"header": list("txyz")}),
        (format_rows(TIMES, XYZ), "header=", {"time": 0, "coordinates": [1, 2, 3]}),
        ("zeit,x,y,z\n" + format_rows(TIMES, XYZ), "time='zeit'", {"time": "zeit"}),
        ("sim_time,x,y,z\n" + format_rows(TIMES, XYZ), "time='sim_time'", {"time": "sim_time"}),
        ("frame,x,y,z\n" + format_rows(FRAMES + 7, XYZ), "rate=", {"rate": 20}),
        ("time,x,y,z\n" + format_rows(FRAMES * 50_000, XYZ), "time_unit=", {"time_unit": "us"}),
        ("t,x,y,z,n\n" + format_rows(TIMES, XYZ, FRAMES), "coordinates=", {"coordinates": list("xyz")}),
        ("t,x,y,z,x,\n" + format_rows(TIMES, XYZ, "?", "inf"), "positions",
         {"coordinates": [1, "y", "z"]}),
        ("time,timestamp,x,y,z\n" + format_rows(TIMES, 3 * TIMES, XYZ), "time=", {"time": "time"}),
    ],
)  # fmt: skip
def test_error_names_an_option_that_resolves_it(write_log, text, message, options):
    with pytest.raises(ValueError, match=re.escape(message)):
        fp.read_demos(write_log(text))
    assert_expected_demo(fp.read_demos(write_log(text), **options))


def test_counters_labels_and_scores_are_ignored_with_a_warning(write_log):
    text = "frame,t_sec,x,y,z,confidence,label,note\n" + format_rows(
        FRAMES, TIMES, XYZ, 0.99, FRAMES % 2, "ok"
    )
    with pytest.warns(
        UserWarning, match="left out the columns 'frame', 'confidence', 'label', 'note'"
    ):
        assert_expected_demo(fp.read_demos(write_log(text)))
    assert_expected_demo(fp.read_demos(write_log("x,y,z\n" + format_rows(XYZ)), rate=20))
    stamps = "header.stamp.sec,header.stamp.nanosec,x,y,z\n" + format_rows(
        *np.divmod(NANOSECONDS, 10**9), XYZ
    )
    assert_expected_demo(fp.read_demos(write_log(stamps)))


def test_tied_times_are_spread_but_interleaved_demos_are_rejected(write_log):
    (demo,) = fp.read_demos(write_log("t,x,y,z\n" + format_rows(FRAMES // 4 / 5, XYZ)))
    assert_expected_demo([demo])
    mixed = XYZ + FRAMES[:, None] % 2
    with pytest.raises(ValueError, match="repeated with another position"):
        fp.read_demos(write_log("t,x,y,z\n" + format_rows(FRAMES // 2 / 10, mixed)))


def test_missing_values_and_dropouts_are_reported(write_log):
    cells = XYZ.astype(object)
    cells[5] = ""
    cells[9] = -9999
    cells[12, 1] = "NaN"
    with pytest.warns(UserWarning, match="3 rows have missing values, first row 8"):
        (demo,) = fp.read_demos(write_log("t,x,y,z\ns,m,m,m\n" + format_rows(TIMES, cells)))
    assert np.argwhere(np.isnan(demo.positions[:, 1])).ravel().tolist() == [5, 9, 12]
    assert len(demo.positions) == 41 and np.isnan(demo.positions).sum() == 7


def test_mixed_naive_and_aware_times_are_rejected(write_log):
    with pytest.raises(ValueError, match="row 3: some times have a time zone"):
        fp.read_demos(write_log("t,x\n2024-01-31T10:00:00+02:00,1\n2024-01-31T10:00:01,2\n"))


FRAME = pd.DataFrame({"t": TIMES} | dict(zip("xyz", XYZ.T, strict=True)))


def test_xlsx_parquet_and_numpy_files_are_read(tmp_path):
    FRAME.to_excel(tmp_path / "a.xlsx", startrow=2, index=False)
    FRAME.assign(t=pd.to_datetime(NANOSECONDS)).to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", t=TIMES, position=XYZ)
    np.save(tmp_path / "a.npy", FRAME.to_numpy())
    for name in ("a.xlsx", "a.parquet", "a.npz"):
        assert_expected_demo(fp.read_demos(tmp_path / name))
    assert_expected_demo(fp.read_demos(tmp_path / "a.npy", time=0))
    assert_expected_demo(fp.read_demos(FRAME.set_index("t")))
    np.savez(tmp_path / "b.npz", first=XYZ, second=XYZ[:9])
    assert [(d.name, len(d.positions)) for d in fp.read_demos(tmp_path / "b.npz")] == [
        ("first", 41),
        ("second", 9),
    ]
    np.savez(tmp_path / "code.npz", np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="not an array of demos"):
        fp.read_demos(tmp_path / "code.npz")


def test_dataframe_is_accepted_wherever_a_file_is(examples):
    frame = pd.read_csv(examples / "reaches.csv")
    demos = fp.read_demos(examples / "reaches.csv")
    fit = fp.learn(fp.Problem.from_demos(frame), frame)
    assert_allclose(fit.weights, fp.learn(fp.Problem.from_demos(demos), demos).weights)
    assert_allclose(fit.log_likelihood(frame), fit.log_likelihood(demos))
    obstacles = fp.read_obstacles(pd.read_csv(examples / "obstacles.csv"))
    assert_array_equal(obstacles.sizes, fp.read_obstacles(examples / "obstacles.csv").sizes)
    paths = [examples / f"town/{name}.csv" for name in ("links", "nodes", "trips")]
    links, nodes, trips = map(pd.read_csv, paths)
    network = fp.read_network(links, nodes)
    assert network.names == fp.read_network(*paths[:2]).names
    assert_array_equal(
        np.concatenate(fp.read_trips(trips, network)),
        np.concatenate(fp.read_trips(paths[2], network)),
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.text("=+-@'\",;ab\n\x1b$", min_size=1, max_size=5)
    .map(lambda text: text + "k")
    .filter(lambda text: text == text.strip())
)
def test_text_round_trips_through_write_table(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("text") / "a.csv"
    write_table(path, {"demo": [name] * 41, "t": TIMES, name: XYZ[:, 1], "y": XYZ[:, 0]})
    (demo,) = fp.read_demos(path)
    assert (demo.name, demo.coordinates) == (name, (name, "y"))


def test_control_characters_in_names_are_escaped_in_output_and_plots(command, tmp_path):
    name = "a\x1b[2J\nConverged"
    cost = tmp_path / "cost.h5"
    write_table(tmp_path / "a.csv", {"t": TIMES, name: XYZ[:, 1], "y": XYZ[:, 0]})
    output = command("learn", tmp_path / "a.csv", "--out", cost)[1]
    assert "\x1b" not in output and output.count("\nConverged") == 1
    assert command("show", cost, "--plot", tmp_path / "a.svg")[0] == 0
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")
