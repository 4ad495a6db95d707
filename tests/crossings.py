"""Synthetic pedestrians who avoid a moving cart, generated without fastpirl."""

import numpy as np
import pandas as pd


def crossings(n_scenes=6, n_walkers=2, seed=0):
    """Tables of the walkers and of each scene's oncoming cart, which alternates between the two sides."""
    rng = np.random.default_rng(seed)
    phase = np.linspace(0, 1, 33)
    walkers = []
    carts = []
    for scene in range(n_scenes):
        side = (-1) ** scene
        t = 100.0 * scene + 4 * phase
        cart = {"t": t, "x": 8 - 8 * phase, "y": side * 0.3, "radius": 0.5}
        carts.append(pd.DataFrame({"day": f"day{scene}", "id": "cart"} | cart))
        for walker in range(n_walkers):
            y = -side * rng.normal(0.9, 0.05) * np.sin(np.pi * phase) ** 2
            y += rng.normal(0, 0.02, 4) @ np.sin(np.pi * np.outer(range(1, 5), phase))
            x = 8 * phase + rng.normal(0, 0.05) * np.sin(2 * np.pi * phase)
            names = {"day": f"day{scene}", "demo": f"w{scene}_{walker}"}
            walkers.append(pd.DataFrame(names | {"t": t, "x": x, "y": y}))
    return pd.concat(walkers), pd.concat(carts)
