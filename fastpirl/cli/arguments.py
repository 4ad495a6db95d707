"""The commands and their options."""

import argparse
import re
from typing import Any, NoReturn, TypeAlias

from ..version import __version__

Subparsers: TypeAlias = "argparse._SubParsersAction[Parser]"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Before Python 3.14, a coordinate such as -1e-3 would be parsed as an option.
        self._negative_number_matcher = re.compile(r"^-(\.?\d|inf$)")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _add_command(
    commands: Subparsers, name: str, handler: str, summary: str, has_seed: bool = True
) -> Parser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=handler)
    parser.add_argument("--overwrite", action="store_true", help="replace output files that exist")
    if has_seed:
        parser.add_argument("--seed", type=int, default=0, metavar="N")
    return parser


def _add_movement_commands(commands: Subparsers) -> None:
    demo = _add_command(
        commands, "demo", "movements:run_demo", "recover the cost of the paper's scene"
    )
    demo.add_argument("--out", metavar="run.h5")
    demo.add_argument("--plot", metavar="figure.png", help="draw the paper's figure 1")

    learn = _add_command(
        commands, "learn", "movements:run_learn", "learn a cost from recorded movements"
    )
    learn.add_argument(
        "demos", nargs="+", metavar="DEMOS", help="text tables, .trc, .xlsx, .parquet, .npy or .npz"
    )
    learn.add_argument(
        "--obstacles", metavar="FILE", help="a table; optional columns: demo (scene), id and t"
    )
    learn.add_argument(
        "--method",
        default="maxent",
        metavar="M",
        help="maxent (default), paper, local, apprenticeship or kkt",
    )
    learn.add_argument("--out", required=True, metavar="cost.h5")
    learn.add_argument(
        "--positions", action="store_true", help="also penalise distance from the demos' mean"
    )
    learn.add_argument(
        "--cost-map",
        action="store_true",
        help="learn a cost map instead of deviation from the demos",
    )
    learn.add_argument(
        "--held-out", action="store_true", help="print held-out errors, with replay baselines"
    )
    learn.add_argument("--n-basis", type=int, metavar="N", help="by default the fewest that fit")
    learn.add_argument(
        "--quaternion", nargs="*", metavar="NAME", help="four columns; detected by default"
    )
    learn.add_argument("--angles", nargs="+", metavar="NAME", help="columns in radians that wrap")
    learn.add_argument("--demo-column", metavar="NAME")
    learn.add_argument("--time-column", metavar="NAME")
    learn.add_argument(
        "--group-column", metavar="NAME", help="demos with the same label may be dependent"
    )
    learn.add_argument(
        "--coordinates",
        nargs="+",
        metavar="NAME",
        help="the columns, markers or list columns to use; a number is a position from 0",
    )
    learn.add_argument(
        "--header", nargs="+", metavar="NAME", help="for a file that names no columns"
    )
    learn.add_argument("--time-unit", metavar="UNIT", help="s, ms, us, ns, min or h")
    learn.add_argument(
        "--rate", type=float, metavar="HZ", help="of a frame counter, or of the rows"
    )
    learn.add_argument(
        "--allow-gaps", action="store_true", help="accept long gaps in a demo's times"
    )
    learn.add_argument(
        "--min-confidence",
        type=float,
        default=0.5,
        metavar="P",
        help="a position whose tracker likelihood is below P is missing (default 0.5; 0 keeps all)",
    )

    plan = _add_command(commands, "plan", "movements:run_plan", "plan a path under a learned cost")
    plan.add_argument("file", metavar="cost.h5")
    plan.add_argument("--start", type=float, nargs="+", required=True, metavar="X")
    plan.add_argument("--goal", type=float, nargs="+", required=True, metavar="X")
    plan.add_argument("--obstacles", metavar="FILE", help="replaces the demos' obstacles")
    plan.add_argument("--scene", metavar="DEMO", help="plan among the obstacles of this demo")
    plan.add_argument(
        "--start-time", type=float, default=0.0, metavar="T", help="when the plan begins"
    )
    plan.add_argument("--duration", type=float, help="by default that of nearby demos")
    for option, summary in {
        "--start-velocity": "zero by default if the demos start at rest",
        "--goal-velocity": "zero by default if the demos end at rest",
        "--lower": "a bound for each coordinate; -inf for none",
        "--upper": "a bound for each coordinate; inf for none",
        "--max-speed": "of the position, or of each coordinate",
    }.items():
        plan.add_argument(option, type=float, nargs="+", metavar="X", help=summary)
    plan.add_argument(
        "--via",
        type=float,
        nargs="+",
        action="append",
        default=[],
        metavar="X",
        help="a time, then a point",
    )
    plan.add_argument(
        "--rate", type=float, metavar="HZ", help="write at this rate, with velocities"
    )
    plan.add_argument("--out", required=True, metavar="path.csv")

    show = _add_command(
        commands, "show", "show:run_show", "summarise a result file", has_seed=False
    )
    show.add_argument("file", metavar="FILE")
    show.add_argument("--json", action="store_true")
    show.add_argument("--plot", metavar="figure.png")


def _add_route_commands(commands: Subparsers) -> None:
    summary = "learn and predict route choice on a road network"
    routes = commands.add_parser("routes", help=summary, description=summary)
    commands = routes.add_subparsers(required=True, metavar="COMMAND")
    learn = _add_command(
        commands, "learn", "routes:run_learn", "learn costs from trips", has_seed=False
    )
    compare = _add_command(
        commands, "compare", "routes:run_compare", "score the paper's five methods"
    )
    evaluate = _add_command(
        commands, "evaluate", "routes:run_evaluate", "score a model on trips", has_seed=False
    )
    predict = _add_command(
        commands, "predict", "routes:run_predict", "predict a route, or destinations"
    )
    flows = _add_command(
        commands, "flows", "routes:run_flows", "assign demand to the links", has_seed=False
    )
    for parser in (learn, compare, flows):
        for table in ("--links", "--nodes"):
            parser.add_argument(table, required=parser is not flows, metavar="FILE")
        for option, basis in (("--per-km", "per kilometre"), ("--per-link", "once per link")):
            parser.add_argument(
                option,
                action="extend",
                nargs="+",
                default=[],
                metavar="COLUMN",
                help=f"link columns to use as features, {basis}",
            )
        parser.add_argument("--crs", help="the coordinate system of x and y, such as EPSG:32610")
        parser.add_argument(
            "--use", help="closes the links whose allowed_uses excludes it; auto by default"
        )
    for parser in (learn, compare):
        parser.add_argument("--trips", required=True, metavar="FILE")
        parser.add_argument("--turn-effects", action="store_true", help="add a cost for each turn")
    for parser in (evaluate, predict, flows):
        parser.add_argument("file", metavar="model.h5")
    for parser in (evaluate, compare):
        parser.add_argument("--json", action="store_true")
    for parser in (learn, compare, evaluate, predict, flows):
        parser.add_argument("--column", action="append", default=[], metavar="OURS=YOURS")
    learn.add_argument("--out", required=True, metavar="model.h5")
    learn.add_argument(
        "--group", metavar="COLUMN", help="labels trips that may be dependent, such as the driver"
    )
    flows.add_argument("demand", metavar="DEMAND", help="a table of origin, destination and demand")
    flows.add_argument(
        "--close", action="extend", nargs="+", default=[], metavar="LINK", help="links to close"
    )
    flows.add_argument("--out", required=True, metavar="flows.csv")
    compare.add_argument("--test", required=True, metavar="FILE", help="the trips to score on")
    evaluate.add_argument("trips", metavar="TRIPS")
    evaluate.add_argument(
        "--destinations", action="store_true", help="score destination prediction too"
    )
    predict.add_argument("--from", dest="origin", metavar="LINK")
    predict.add_argument("--to", dest="destination", metavar="LINK")
    predict.add_argument("--samples", type=int, default=0, metavar="N", help="random routes to add")
    predict.add_argument("--trips", metavar="FILE", help="unfinished trips; the map shows the last")
    predict.add_argument("--out", metavar="FILE", help=".csv, or .geojson for routes")
    predict.add_argument("--plot", metavar="map.png")


def build_parser() -> Parser:
    parser = Parser(prog="fastpirl", description="Learn cost functions from demonstrations.")
    parser.add_argument("--version", action="version", version=f"fastpirl {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_movement_commands(commands)
    _add_route_commands(commands)
    summary = "compile the kernels now, as for an image or a cluster"
    warm = commands.add_parser("warm", help=summary, description=summary)
    warm.set_defaults(run="warm:run_warm")
    warm.add_argument("--only", nargs="+", choices=["paper", "recordings", "systems", "discrete"])
    study = _add_command(
        commands, "study", "study:run_study", "run a grid of cases", has_seed=False
    )
    study.add_argument("file", metavar="study.toml")
    study.add_argument("--out", required=True, metavar="DIR")
    study.add_argument("--resume", action="store_true", help="skip the finished cases in DIR")
    execution_options = study.add_mutually_exclusive_group()
    execution_options.add_argument("--scheduler", metavar="ADDRESS", help="of a Dask cluster")
    execution_options.add_argument(
        "--workers", type=int, metavar="N", help="local processes; by default one per core"
    )
    return parser
