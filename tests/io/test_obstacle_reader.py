"""`read_obstacles`: columns, units, tracks and scenes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp


def read_obstacle_text(tmp_path, text):
    (tmp_path / "o.csv").write_text(text)
    return fp.read_obstacles(tmp_path / "o.csv")


def test_tracks_with_different_times_combine_with_a_static_obstacle(tmp_path):
    rows = "a,2,4,0,1\nb,1,0,5,2\na,0,0,0,1\npost,,7,7,3\nb,3,0,9,2\n"
    obstacles = read_obstacle_text(tmp_path, "id,t,x,y,radius\n" + rows)
    absent = [np.nan] * 2
    assert obstacles.radii.tolist() == [3, 1, 2]
    assert_allclose(
        obstacles.interpolate_centres(np.array([0.5, 1.5, 2.5, 60])),
        [
            [[7, 7], [1, 0], absent],
            [[7, 7], [3, 0], [0, 6]],
            [[7, 7], absent, [0, 8]],
            [[7, 7], absent, absent],
        ],
    )


def test_a_row_with_no_demo_is_in_every_scene(tmp_path):
    scenes = read_obstacle_text(tmp_path, "demo,x,y,radius\n1,1,1,1\n,5,5,1\n2,2,2,1\n")
    assert {name: scene.centres[:, 0].tolist() for name, scene in scenes.items()} == {
        "1": [5, 1],
        "2": [5, 2],
    }


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("0,0,0,1\n0,1,1,1\n1,1,1,1", "row 3: this time is repeated"),
        ("0,0,0,1\n1,1,1,2", "row 3: an obstacle cannot change its size"),
        ("0,0,0,1", "row 2: a moving obstacle needs two times"),
        (",0,,1", "row 2: an obstacle with no time"),
        ("2024-01-01T10:00:00,0,0,1", "in seconds"),
    ],
)
def test_invalid_track_error_names_the_cause(tmp_path, rows, cause):
    with pytest.raises(ValueError, match=cause):
        read_obstacle_text(tmp_path, "t,x,y,radius\n" + rows)


def test_obstacle_columns_are_matched_by_name(tmp_path):
    obstacles = read_obstacle_text(
        tmp_path, ("Scene\nY;size_x;X;Size Y;radius\n2;0,5;1;0,25;\n4;;3;;0,1\n")
    )
    obstacles = obstacles.reorder_coordinates(["x", "y"])
    assert_array_equal(obstacles.centres, [[1, 2], [3, 4]])
    assert_array_equal(obstacles.sizes, [[0.5, 0.25], [0, 0]])
    assert_array_equal(obstacles.radii, [0, 0.1])
    for text, message in [
        ("x,y\n1,2", "radius or a size"),
        ("x,y,size_x\n1,2,3", "no column 'size_y'"),
        ("x,y,radius\n1,2,-3", "row 2: a size or radius is negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_obstacle_text(tmp_path, text)


@pytest.mark.parametrize(
    "header",
    [
        "x,y,radius,size_x,size_y\n-,-,-,-,-",
        "x,y,radius,size_x,size_y\nft,ft,feet,ft,ft",
        "x,y,radius,size_x,size_y\n[pixels],[pixels],[pixels],[pixels],[pixels]",
        "x (m),y (m),radius (m),size_x (m),size_y [m]",
    ],
)
def test_obstacles_with_units_are_read(tmp_path, header):
    obstacles = read_obstacle_text(tmp_path, (header + "\n1,2,,0.5,0.25\n3,4,0.1,,\n"))
    assert_array_equal(obstacles.centres, [[1, 2], [3, 4]])
    assert_array_equal(obstacles.sizes, [[0.5, 0.25], [0, 0]])
    assert_array_equal(obstacles.radii, [0, 0.1])
