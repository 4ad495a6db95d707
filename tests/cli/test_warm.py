import sys

from fastpirl.backend import compilation_context


def test_after_warm_a_command_compiles_nothing(command, script, examples):
    status, output, _ = command("warm")
    assert status == 0 and "The kernels are in" in output
    script_output = script(f"""
from numba.core import event
from fastpirl.cli import main
with event.install_recorder("numba:compile") as compiled:
    main(["demo"])
    main(["learn", r"{examples}/reaches.csv", "--obstacles", r"{examples}/obstacles.csv", "--out", "c.h5"])
    main(["plan", "c.h5", "--start", "0", "0", "--goal", "1", "0", "--out", "p.csv"])
print(len(compiled.buffer), "compiled")
""")
    assert "p.csv" in script_output and script_output.endswith("\n0 compiled\n")


def test_compilation_notice_is_printed_once_and_only_to_a_terminal(capsys, monkeypatch):
    for is_terminal in (False, True):
        compilation_context._print_compilation_notice.cache_clear()
        monkeypatch.setattr(sys.stderr, "isatty", lambda value=is_terminal: value)
        for _ in range(2):
            with compilation_context.wrap_compilation():
                pass
        assert capsys.readouterr().err.count("compiling") == is_terminal
