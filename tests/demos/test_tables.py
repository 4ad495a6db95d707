import gzip

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastpirl as fp

ROWS = ["0,0.0,1.5,-2.25", "0,0.5,2.5,3.0", "0,1.0,3.5,4.0", "1,0.0,0.125,1.0", "1,2.0,7.0,8.0"]
HEADER = "demo,t,x,y"
REFERENCE_TABLE = "\n".join([HEADER, *ROWS]) + "\n"


def format_with_times(format_time):
    cells = [row.split(",") for row in ROWS]
    return "\n".join(
        [HEADER, *(",".join([d, format_time(float(t)), *rest]) for d, t, *rest in cells)]
    )


EQUIVALENT_TABLES = {
    "semicolons": REFERENCE_TABLE.replace(",", ";"),
    "tabs": REFERENCE_TABLE.replace(",", "\t"),
    "spaces": REFERENCE_TABLE.replace(",", "   "),
    "decimal commas": REFERENCE_TABLE.replace(",", ";").replace(".", ","),
    "byte-order mark and CRLF": "\ufeff" + REFERENCE_TABLE.replace("\n", "\r\n"),
    "case and padding": REFERENCE_TABLE.replace(HEADER, " Demo , T ,X,  Y"),
    "blank rows": "\n" + REFERENCE_TABLE.replace("\n", "\n\n,,,\n"),
    "title": "Reaches in x, y, by the left arm\n\n" + REFERENCE_TABLE,
    "padded title": "Reaches,,,\n" + REFERENCE_TABLE,
    "interleaved and unordered": "\n".join([HEADER, *(ROWS[i] for i in (2, 4, 0, 3, 1))]),
    "text identifiers": REFERENCE_TABLE.replace("\n0,", "\nNA,").replace("\n1,", '\n"trial, b",'),
    "unix time": format_with_times(lambda t: str(1_700_000_000 + t)),
    "iso time": format_with_times(lambda t: f"2026-03-01T10:00:{t:06.3f}+01:00"),
    "trailing separators": REFERENCE_TABLE.replace("\n", ",\n"),
    "row counter": "\n".join(["," + HEADER, *(f"{i},{row}" for i, row in enumerate(ROWS))]),
    "column order": "\n".join(",".join(row.split(",")[::-1]) for row in [HEADER, *ROWS]),
    "UTF-16": REFERENCE_TABLE.replace(",", "\t").encode("utf-16"),
    "Windows-1252": REFERENCE_TABLE.replace("\n0,", "\nÜbung,").encode("cp1252"),
    "milliseconds in the header": format_with_times(lambda t: str(1000 * t)).replace(
        ",t,", ",Time (ms),"
    ),
    "microseconds in the name": format_with_times(lambda t: str(1e6 * t)).replace(
        ",t,", ",time_us,"
    ),
    "a row of units": format_with_times(lambda t: str(1000 * t)).replace(
        HEADER, HEADER + "\n,ms,m,m"
    ),
    "unix milliseconds": format_with_times(lambda t: str(int(1.7e12 + 1e3 * t))),
    "unix nanoseconds": format_with_times(lambda t: str(int(1.7e18 + 1e9 * t))),
    "times of day": format_with_times(lambda t: f"10:00:{t:05.2f}"),
    "past midnight": format_with_times(lambda t: f"23:59:{59 + t}" if t < 1 else f"00:00:0{t - 1}"),
    "usual names": REFERENCE_TABLE.replace(HEADER, "trial,time,x,y"),
}


def assert_reference_demos(demos):
    assert len(demos) == 2
    assert_array_equal(demos[0].positions, [[1.5, -2.25], [2.5, 3], [3.5, 4]])
    assert_array_equal(demos[1].positions, [[0.125, 1], [7, 8]])
    assert_allclose([*demos[0].phases, demos[0].duration, demos[1].duration], [0, 0.5, 1, 1, 2])


@pytest.fixture
def write_table_file(tmp_path):
    def write_file(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("variant", EQUIVALENT_TABLES)
def test_equivalent_tables_give_the_same_demos(write_table_file, variant):
    assert_reference_demos(fp.read_demos(write_table_file(EQUIVALENT_TABLES[variant])))


def test_gzip_duplicate_rows_and_custom_column_names_are_read(write_table_file):
    assert_reference_demos(
        fp.read_demos(write_table_file(gzip.compress(REFERENCE_TABLE.encode()), "table.csv.gz"))
    )
    with pytest.warns(UserWarning, match="1 repeated rows"):
        assert_reference_demos(fp.read_demos(write_table_file(REFERENCE_TABLE + ROWS[1])))
    other = write_table_file(
        REFERENCE_TABLE.replace("\n", ",9\n").replace(HEADER + ",9", "run,clock,east,north,force")
    )
    assert_reference_demos(
        fp.read_demos(other, demo="Run", time="clock", coordinates=["east", "north"])
    )


def test_multiple_files_and_npy_arrays_are_read(write_table_file, tmp_path):
    demos = fp.read_demos(
        [write_table_file("x,y\n1,2\n3,4", "a.csv"), write_table_file("Y;X\n2;1\n4;3", "b.csv")]
    )
    assert [demo.name for demo in demos] == ["a.csv", "b.csv"]
    assert_array_equal(demos[0].positions, demos[1].positions)
    np.save(tmp_path / "a.npy", np.arange(24).reshape(2, 4, 3))
    assert_array_equal(fp.read_demos(tmp_path / "a.npy")[1].positions[0], [12, 13, 14])
    np.save(tmp_path / "code.npy", np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="not an array of demos"):
        fp.read_demos(tmp_path / "code.npy")


TABLE_WITH_GAP = "t,x\n" + "".join(f"{t + 500 * (t > 5)},{t}\n" for t in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("\n".join(ROWS), "row 1: numbers come before any header"),
        ("Title\n\n" + REFERENCE_TABLE.replace("2.5,", "oops,"), "row 5: 'x' is 'oops'"),
        (REFERENCE_TABLE.replace("2.5,", "2,5,"), "row 3: 5 values"),
        (REFERENCE_TABLE.replace("2.5,3.0", "2,5,3,0"), "row 3: 6 values"),
        (
            REFERENCE_TABLE.replace("2.5,", '"2,500",'),
            "row 3: '2,500' may have a decimal comma or a thousands",
        ),
        (REFERENCE_TABLE.replace("0,0.5,", "0,0.0,"), "row 3: the time of row 2 is repeated"),
        (REFERENCE_TABLE.replace(",y", ",X"), "two columns are named"),
        (REFERENCE_TABLE.replace(",t,", ",frame,"), "'frame' is a counter.*rate="),
        (REFERENCE_TABLE.replace("demo", "Subject ID"), "'Subject ID' may identify demos"),
        ("take,x\n" + "".join(f"{t // 6},{t}\n" for t in range(12)), "'take' may identify demos"),
        (REFERENCE_TABLE.replace("2.5,", "inf,"), "row 3: 'x' is 'inf'"),
        (bytes(range(256)), "not text"),
        (TABLE_WITH_GAP, "row 8: a gap of 501"),
    ],
)
def test_invalid_table_error_names_the_row_and_the_cause(write_table_file, text, message):
    with pytest.raises(ValueError, match=rf"table\.csv.*{message}"):
        fp.read_demos(write_table_file(text))


def test_allow_gaps_accepts_a_long_gap(write_table_file):
    assert fp.read_demos(write_table_file(TABLE_WITH_GAP), allow_gaps=True)[0].duration == 511


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_non_ascii_text_late_in_a_long_file_is_decoded(tmp_path, encoding):
    rows = [f"{name},{k},{k / 7:.9f}" for name in ("reach", "Übung") for k in range(100_000)]
    (tmp_path / "long.csv").write_bytes("\n".join(["demo,t,x", *rows]).encode(encoding))
    first, second = fp.read_demos(tmp_path / "long.csv")
    assert len(first.times) == 100_000
    assert np.array_equal(first.positions, second.positions)


@pytest.mark.parametrize(
    "title", ["A title", 'Run 5" pipe', '"Two\nlines"', "\n\nA title\n", '"Bench", "a, b"']
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_no_row_is_lost_or_misnumbered_below_a_title(tmp_path, title, ending):
    path = tmp_path / "log.csv"
    text = f"{title}\nt,x,y\n0,1,2\n1,3,4\n2,5,6\n"
    path.write_text(text, newline=ending)
    assert fp.read_demos(path)[0].positions.tolist() == [[1, 2], [3, 4], [5, 6]]
    path.write_text(text + "3,7,8,9,10\n", newline=ending)
    with pytest.raises(ValueError, match=f"row {text.count(chr(10)) + 1}: "):
        fp.read_demos(path)
