"""Writes the example files in this directory. They are synthetic: no person or robot made them."""

from pathlib import Path

import numpy as np
import pandas as pd

import fastpirl as fp

OUTPUT_DIRECTORY = Path(__file__).parent


def write_reaches():
    """Write twelve planar reaches that arc over a box and a disc, in metres and seconds."""
    rng = np.random.default_rng(0)
    frames = []
    for demo in range(12):
        start = rng.normal([0, 0], 0.04)
        goal = rng.normal([1, 0], 0.02)
        duration = rng.uniform(1.6, 2.4)
        phase = np.linspace(0, 1, round(duration * 25) + 1)[:, None]
        progress = phase**3 * (10 - 15 * phase + 6 * phase**2)
        perturbation = np.sin(np.pi * phase * np.arange(1, 5)) @ rng.normal(0, 0.008, (4, 2))
        arc = np.sin(np.pi * progress) * [0, rng.normal(0.27, 0.015)]
        x, y = (start + progress * (goal - start) + arc + perturbation).T
        frames.append(pd.DataFrame({"demo": demo, "t": phase[:, 0] * duration, "x": x, "y": y}))
    pd.concat(frames).to_csv(OUTPUT_DIRECTORY / "reaches.csv", index=False, float_format="%.4f")
    header = "x,y,radius,size_x,size_y\n"
    (OUTPUT_DIRECTORY / "obstacles.csv").write_text(
        header + "0.45,0.05,,0.2,0.3\n0.75,0.02,0.07,,\n"
    )
    (OUTPUT_DIRECTORY / "moved.csv").write_text(header + "0.45,0.22,,0.2,0.3\n0.75,0.02,0.07,,\n")


def write_town(grid_size=9):
    """Write a grid network with a fast ring and cross, and trips sampled from known weights."""
    rng = np.random.default_rng(0)
    cells = np.argwhere(np.ones((grid_size, grid_size)))
    node_positions = 200 * cells + rng.normal(0, 25, cells.shape)
    nodes = pd.DataFrame({"node_id": range(grid_size**2)})
    nodes["lon"], nodes["lat"] = (node_positions / 111_195).round(6).T
    tails, heads = np.nonzero(np.abs(cells[:, None] - cells).sum(axis=2) == 1)
    street_index = np.where(cells[tails, 0] == cells[heads, 0], cells[tails, 0], cells[tails, 1])
    links = pd.DataFrame({"link_id": range(len(tails)), "from_node": tails, "to_node": heads})
    links["length_m"] = np.linalg.norm(node_positions[heads] - node_positions[tails], axis=1).round(
        1
    )
    links["road_class"] = np.select(
        [street_index % (grid_size - 1) == 0, street_index == grid_size // 2],
        ["primary", "secondary"],
        "residential",
    )
    network = fp.roads.Network.from_tables(links, nodes)
    costs = {
        "km residential": 14,
        "km primary": 9,
        "km secondary": 11,
        "left": 1.2,
        "right": 0.6,
        "link": 0.3,
    }
    weights = [costs.get(name, 4.0) for name in network.names]
    destinations = rng.choice(len(links), 12, replace=False)
    (OUTPUT_DIRECTORY / "town").mkdir(exist_ok=True)
    for name, count in (("trips", 400), ("test", 100), ("unfinished", 3)):
        endpoints = rng.integers(len(links), size=count), rng.choice(destinations, count)
        routes = fp.roads.sample(network, weights, *endpoints, seed=count)
        routes = [
            route[: len(route) // 2 + 1] if name == "unfinished" else route for route in routes
        ]
        rows = [(trip, link) for trip, route in enumerate(routes) for link in route]
        pd.DataFrame(rows, columns=["trip_id", "link_id"]).to_csv(
            OUTPUT_DIRECTORY / f"town/{name}.csv", index=False
        )
    demand = {"origin": [3, 40, 250], "destination": [250, 250, 3], "demand": [120, 80, 45]}
    pd.DataFrame(demand).to_csv(OUTPUT_DIRECTORY / "town/demand.csv", index=False)
    links.to_csv(OUTPUT_DIRECTORY / "town/links.csv", index=False)
    nodes.to_csv(OUTPUT_DIRECTORY / "town/nodes.csv", index=False, float_format="%.6f")


if __name__ == "__main__":
    write_reaches()
    write_town()
