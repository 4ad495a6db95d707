"""The `routes` commands."""

import json
from argparse import Namespace
from typing import Any

import numpy as np

from .. import api, roads
from ..core import validation
from ..io.readers.networks import read_network
from ..io.readers.routes import read_demand, read_named_trips, read_trips, write_routes
from ..io.tables.csv_writer import write_table
from ..roads.access import DEFAULT_USE
from .outputs import get_failure_message, validate_output_option

N_TOP_DESTINATIONS = 5


def _parse_column_mapping(arguments: Namespace) -> dict[str, str]:
    if not all("=" in pair for pair in arguments.column):
        raise ValueError("--column takes OURS=YOURS, such as link_id=edge")
    return dict(pair.split("=", 1) for pair in arguments.column)


def _load_network(arguments: Namespace) -> roads.Network:
    return read_network(
        arguments.links,
        arguments.nodes,
        columns=_parse_column_mapping(arguments),
        per_km=arguments.per_km,
        per_link=arguments.per_link,
        crs=arguments.crs,
        use=DEFAULT_USE if arguments.use is None else arguments.use,
    )


def _load_route_fit(arguments: Namespace) -> roads.RouteFit:
    fit = api.load(arguments.file)
    if not isinstance(fit, roads.RouteFit):
        raise ValueError(f"{arguments.file} holds no route model; run fastpirl routes learn")
    return fit


def _print_scores(table: dict[str, dict[str, Any]]) -> None:
    print(f"{'':26}{'Matching':>10}{'90% Match':>11}{'Log Prob':>10}")
    for name, row in table.items():
        log_prob = "n/a" if row["log_prob"] is None else f"{row['log_prob']:.2f}"
        print(f"{name:26}{row['matching']:10.1%}{row['match_90']:11.1%}{log_prob:>10}")


def run_learn(arguments: Namespace) -> str | None:
    out = validate_output_option(arguments, "out")
    network = _load_network(arguments)
    _, trips, groups = read_named_trips(
        arguments.trips, network, _parse_column_mapping(arguments), arguments.group
    )
    fit = roads.learn(network, trips, groups=groups, turn_effects=arguments.turn_effects)
    api.save(fit, out, overwrite=arguments.overwrite)
    print(fit)
    if fit.effect_spread:
        print(f"Turn effects have a prior deviation of {fit.effect_spread:g}.")
    if fit.named_weights[fit.main_feature] > 0:
        print(f"\nCosts in seconds, if {fit.main_feature!r} is driven at 50 km/h:")
        print("\n".join(f"  {name:24}{seconds:10.1f}" for name, seconds in fit.seconds().items()))
    return get_failure_message(fit)


def run_evaluate(arguments: Namespace) -> None:
    fit = _load_route_fit(arguments)
    trips = read_trips(arguments.trips, fit.network, columns=_parse_column_mapping(arguments))
    scores = fit.evaluate(trips)
    accuracy = fit.destination_accuracy(trips) if arguments.destinations else {}
    if arguments.json:
        print(json.dumps({**scores, **({"destinations": accuracy} if accuracy else {})}))
        return
    _print_scores({fit.method: scores})
    if accuracy:
        print("\nDestinations:\n" + "".join(f"{name:>15}" for name in accuracy))
        for row in zip(*accuracy.values(), strict=True):
            print("".join(f"{value:15.4g}" for value in row))


def run_compare(arguments: Namespace) -> None:
    columns = _parse_column_mapping(arguments)
    network = _load_network(arguments)
    training, test = (
        read_trips(path, network, columns=columns) for path in (arguments.trips, arguments.test)
    )
    table = roads.compare(
        network, training, test, turn_effects=arguments.turn_effects, seed=arguments.seed
    )
    if arguments.json:
        print(json.dumps(table))
    else:
        _print_scores(table)


def run_flows(arguments: Namespace) -> None:
    out = validate_output_option(arguments, "out")
    fit = _load_route_fit(arguments)
    table_paths = arguments.links, arguments.nodes
    if any([*table_paths, arguments.per_km, arguments.per_link, arguments.crs, arguments.use]):
        if not all(table_paths):
            raise ValueError("a changed network needs both --links and --nodes")
        fit = fit.on(_load_network(arguments))
    if arguments.close:
        fit = fit.on(fit.network.without(fit.network.index(arguments.close)))
    origins, destinations, demand = read_demand(
        arguments.demand, fit.network, _parse_column_mapping(arguments)
    )
    flows = fit.flows(origins, destinations, demand)
    write_table(out, {"link_id": fit.network.ids, "flow": flows})
    print(
        f"{demand.sum():,.6g} trips; the busiest link is {fit.network.label(flows.argmax())}, "
        f"with {flows.max():,.6g}"
    )


def run_predict(arguments: Namespace) -> None:
    out = validate_output_option(arguments, "out")
    plot = validate_output_option(arguments, "plot")
    fit = _load_route_fit(arguments)
    network = fit.network
    endpoints = [arguments.origin, arguments.destination]
    if endpoints.count(None) != (0 if arguments.trips is None else 2):
        raise ValueError("give --from and --to for a route, or --trips for destinations")
    probabilities = None
    if arguments.trips is None:
        links = network.index(endpoints)
        origins = np.full(
            validation.validate_integer("--samples", arguments.samples, 0, 10**6), links[0]
        )
        routes = {"likeliest": fit.likeliest(*links)[0]}
        routes |= {
            f"sample_{i}": r
            for i, r in enumerate(fit.sample(origins, links[1], seed=arguments.seed))
        }
        if out:
            write_routes(out, network, routes)
        print("likeliest route:", " ".join(network.label(routes["likeliest"])))
    else:
        names, segments, _ = read_named_trips(
            arguments.trips, network, _parse_column_mapping(arguments)
        )
        # For a trip that was split at gaps, only the last segment is kept.
        routes = dict(zip(names, segments, strict=True))
        rows = []
        for name, route in routes.items():
            probabilities = fit.destinations(route)
            top_links = np.argsort(-probabilities, kind="stable")[:N_TOP_DESTINATIONS]
            rows += [(name, network.label(link), probabilities[link]) for link in top_links]
            print(
                f"trip {name}: link {network.label(top_links[0])}, "
                f"with probability {probabilities[top_links[0]]:.2f}"
            )
        if out:
            write_table(
                out,
                dict(
                    zip(("trip_id", "link_id", "probability"), zip(*rows, strict=True), strict=True)
                ),
            )
        routes = {name: route}
    if plot:
        from ..plots import common, maps

        common.save_figure(maps.plot_routes(fit, list(routes.values()), probabilities), plot)
