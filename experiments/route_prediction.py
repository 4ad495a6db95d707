"""Route and destination prediction on the Shanghai taxi trips.

FASTPIRL_DATA=<directory> python experiments/route_prediction.py
"""

import pandas as pd
from real_datasets import load_shanghai

import fastpirl as fp

if __name__ == "__main__":
    network, training, test = load_shanghai("train_10000", "test")
    for turn_effects in (False, True):
        fit = fp.roads.learn(network, training, turn_effects=turn_effects)
        print(f"{turn_effects=}", fit, fit.effect_spread, fit.evaluate(test), sep="\n")
        print(pd.DataFrame(fit.destination_accuracy(test)), flush=True)
    print(pd.DataFrame(fp.roads.compare(network, training, test)).T)
