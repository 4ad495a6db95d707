"""Held-out error on pedestrians who cross a cart's path (CITR), with and without the cart in the cost.

FASTPIRL_DATA=<directory> python experiments/moving_obstacle.py [radius [margin]]
"""

import sys

import pandas as pd
from real_datasets import load_citr

import fastpirl as fp

if __name__ == "__main__":
    demos, carts, scenes = load_citr(*map(float, sys.argv[1:]))
    with_cart = fp.held_out_error(demos, groups=scenes, obstacles=carts, folds=4)
    without_cart = fp.held_out_error(demos, groups=scenes, folds=4)
    table = pd.DataFrame({"with the cart": with_cart, "without": without_cart})
    print(table.to_string(float_format="%.4f"))
    baseline = min(without_cart["learned cost"], without_cart["constant-speed line"])
    print(f"ratio to the better of a line and no cart: {with_cart['learned cost'] / baseline:.3f}")
