"""The result of route learning, with its predictions and scores."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from ..estimators.estimate import Estimate
from . import routing
from .destinations import DestinationPredictor
from .factorization import NumericFactorization
from .features import build_weight_transfer_matrix, is_distance_feature
from .geometry import project_to_metres
from .likelihood import TripList, Trips
from .network import Network
from .od_pairs import OriginDestinationPairs


@dataclass(frozen=True, eq=False, kw_only=True)
class RouteFit(Estimate):
    """The result of `roads.learn`: an `Estimate` that predicts routes and destinations.

    Its methods take and return links as indices; `network.index` and `network.label` convert ids.

    Attributes
    ----------
    weights : (F,)
        With `names`, `stderr`, `converged` and the other attributes of `Estimate`.
    network : Network
    effects : (n_turns,) or None
        The additive cost of each turn.
    effect_spread : float or None
        The standard deviation of the effects' prior.
    arrivals : (n_links,)
        How many of the trips ended on each link.
    passages : (n, 4) or None
        Rows of link, destination, and the counts of trips to it that left, and started on, the link.
    trips_log_likelihood : float or None
        The log-likelihood of the training trips.

    Examples
    --------
    >>> import fastpirl as fp
    >>> network = fp.read_network("data/town/links.csv", "data/town/nodes.csv")
    >>> fit = fp.roads.learn(network, fp.read_trips("data/town/trips.csv", network))
    >>> route = fit.likeliest(*network.index(["3", "250"]))[0]
    >>> network.label(route[[0, -1]]), fit.destinations(route[:5]).shape
    (['3', '250'], (288,))
    """

    network: Network = field(repr=False)
    arrivals: Array = field(repr=False)
    effects: Array | None = field(default=None, repr=False)
    effect_spread: float | None = None
    passages: Array | None = field(default=None, repr=False)
    trips_log_likelihood: float | None = None

    @property
    def named_weights(self) -> dict[str, float]:
        """The weights by feature name. Every function of `roads` accepts this form."""
        return dict(zip(self.names, self.weights.tolist(), strict=True))

    @property
    def aic(self) -> float | None:
        """Akaike's information criterion. None with turn effects, whose parameter count is undefined."""
        if self.trips_log_likelihood is None or self.effects is not None:
            return None
        return 2 * len(self.weights) - 2 * self.trips_log_likelihood

    def __str__(self) -> str:
        statistics = {"log-likelihood": self.trips_log_likelihood, "AIC": self.aic}
        line = "   ".join(
            f"{name}: {value:,.1f}" for name, value in statistics.items() if value is not None
        )
        return super().__str__().replace("\n", f"\n{line}\n" if line else "\n", 1)

    def on(self, network: Network) -> "RouteFit":
        """The same fit on a changed network, with links added, closed or altered.

        Weights are matched by name, and links by id; a new turn has a zero effect. A feature
        that has no weight is an error.

        Returns
        -------
        RouteFit
            Its `names` and `weights` are in the order of the new network's features.
        """
        old_network = self.network
        new_network = validation.validate_type("network", network, Network)
        matrix = build_weight_transfer_matrix(
            self.names, old_network.baselines, new_network.names, new_network.baselines
        )
        # Each new link's old index, and each old link's new one; −1 where it has none.
        old_indices = old_network.find_link_indices(new_network.ids)
        new_indices = new_network.find_link_indices(old_network.ids)
        effects = None
        passages = None
        degrees_of_freedom = None
        if self.effects is not None:
            from_links = old_indices[new_network.from_link]
            to_links = old_indices[new_network.to_link]
            turns = np.where(
                np.minimum(from_links, to_links) < 0, -1, old_network.turns(from_links, to_links)
            )
            effects = np.where(turns < 0, 0, self.effects[turns])
        if self.passages is not None:
            passages = np.column_stack([new_indices[self.passages[:, :2]], self.passages[:, 2:]])
            passages = passages[(passages >= 0).all(axis=1)]
        if self.degrees_of_freedom is not None:
            degrees_of_freedom = np.where(matrix != 0, self.degrees_of_freedom, np.inf).min(axis=1)
        is_unidentified = matrix[:, np.isin(self.names, self.unidentified)].any(axis=1)
        return replace(
            self,
            network=new_network,
            names=new_network.names,
            weights=matrix @ self.weights,
            covariance=None if self.covariance is None else matrix @ self.covariance @ matrix.T,
            mc_error=None,
            bounds=None,
            degrees_of_freedom=degrees_of_freedom,
            unidentified=tuple(np.array(new_network.names)[is_unidentified].tolist()),
            effects=effects,
            arrivals=np.where(old_indices < 0, 0, self.arrivals[old_indices]),
            passages=passages,
            trips_log_likelihood=None,
        )

    def flows(self, origins: ArrayLike, destinations: ArrayLike, demand: ArrayLike = 1.0) -> Array:
        """The expected traffic on each link, over all routes and with no congestion.

        Parameters
        ----------
        origins, destinations : int or (n,)
            Link indices. A scalar is broadcast against the other argument.
        demand : float or (n,), default 1
            The number of trips of each pair. A pair with positive demand must have a route.

        Returns
        -------
        (n_links,) array
            A trip counts on its first and last link too, and once for each pass of a loop.
        """
        network = self.network
        pairs = OriginDestinationPairs(self.network, origins, destinations)
        demand = validation.validate_broadcast("demand", demand, len(pairs.origins))
        validation.validate_rows(
            "demand",
            demand < 0,
            lambda k: f"the demand of pair {k} is negative: {np.asarray(demand)[k]:g}",
        )
        if len(active_indices := np.flatnonzero(demand)) == 0:
            return np.zeros(network.n_links)
        active_pairs = OriginDestinationPairs(
            network,
            pairs.origins[active_indices],
            pairs.destinations[active_indices],
            demand[active_indices],
        )
        log_z, counts = active_pairs.compute_log_partition(self.turn_costs, True)
        if np.isinf(log_z).any():
            raise pairs.build_unreachable_error(int(active_indices[log_z.argmin()]))
        inflows = np.bincount(network.to_link, counts, network.n_links)
        # The counts are differences, so rounding can leave an unused link just below zero.
        return np.maximum(inflows, 0) + np.bincount(pairs.origins, demand, network.n_links)

    @property
    def turn_costs(self) -> Array:
        """(n_turns,): each turn's learned cost, with its effect."""
        return self.network.turn_costs(self.weights, self.effects)

    def likeliest(self, origins: ArrayLike, destinations: ArrayLike) -> list[Array]:
        """A list of the most probable route for each origin and destination; see `roads.likeliest`."""
        return routing.likeliest(
            self.network, self.weights, origins, destinations, effects=self.effects
        )

    def sample(self, origins: ArrayLike, destinations: ArrayLike, *, seed: int = 0) -> list[Array]:
        """A list of one random route for each origin and destination; see `roads.sample`."""
        return routing.sample(
            self.network, self.weights, origins, destinations, effects=self.effects, seed=seed
        )

    def evaluate(self, trips: TripList) -> dict[str, float]:
        """Score the model on trips, as Ziebart et al. do.

        Returns
        -------
        dict
            "matching" is the mean fraction of a trip's distance that lies on the likeliest route,
            "match_90" the fraction of trips where that is at least 0.9, and "log_prob" the mean log
            probability of a trip.
        """
        test_trips = Trips(self.network, trips)
        costs = self.turn_costs
        routes = routing.find_most_probable_routes(test_trips.od_pairs, costs)
        scores = routing.compute_match_scores(test_trips, routes)
        log_likelihood = test_trips.compute_log_likelihood(costs, False)[0]
        return scores | {"log_prob": log_likelihood / len(test_trips)}

    @property
    def main_feature(self) -> str:
        """The kilometres of the most frequent road class or, without classes, the first feature."""
        network = self.network
        link_counts = [
            len(np.unique(network.to_link[column != 0])) if is_distance_feature(name) else 0
            for name, column in zip(self.names, network.features.T, strict=True)
        ]
        return self.names[np.argmax(link_counts)]

    def seconds(self, feature: str | None = None, speed: float = 50.0) -> dict[str, float]:
        """The weights in seconds, if a kilometre of `feature` costs its driving time at `speed` km/h.

        By default `feature` is `main_feature`.

        Returns
        -------
        dict
            Seconds for each unit of each feature, by name.
        """
        index = self.names.index(
            validation.validate_choice("feature", feature or self.main_feature, self.names)
        )
        if not self.weights[index] > 0:
            raise ValueError(
                f"feature must have a positive weight, but {self.names[index]!r} has "
                f"{self.weights[index]:.3g}; choose another"
            )
        scale = 3600 / validation.validate_positive("speed", speed) / self.weights[index]
        return dict(zip(self.names, (scale * self.weights).tolist(), strict=True))

    @cached_property
    def _factorization(self) -> NumericFactorization:
        return NumericFactorization(self.network.symbolic_factorization, self.turn_costs)

    @cached_property
    def _destination_predictor(self) -> DestinationPredictor:
        return DestinationPredictor(self.arrivals, self.passages)

    def destinations(self, partial_trip: ArrayLike) -> Array:
        """Predict the destination of a trip from its links so far.

        Returns
        -------
        (n_links,) array
            Bayes' rule gives P(d | the trip so far) ∝ P(d | its first link) Z(its last → d)/Z(its
            first → d). The result is a weighted geometric mean of that, and of the destination
            frequencies of the training trips through its last link.
        """
        links = validation.validate_indices("partial_trip", partial_trip, self.network.n_links)
        Trips(self.network, list(np.column_stack([links[:-1], links[1:]])) or [links])
        log_z_from_first, log_z_from_last = (
            self._factorization.compute_log_sums(int(link), to_links=False)
            for link in links[[0, -1]]
        )
        return self._destination_predictor.predict_from_model(
            links, log_z_from_first, log_z_from_last
        )

    def destination_accuracy(
        self, trips: TripList, shares: Sequence[float] = (0.1, 0.3, 0.5, 0.7, 0.9)
    ) -> dict[str, list[float]]:
        """Score `destinations` on trips, given the first fraction of their links, for each of `shares`.

        Returns
        -------
        dict of lists, with an entry for each of `shares`
            "seen" is the fraction, "accuracy" how often the most probable destination is the true one,
            and "log_prob" the true one's mean log probability. With a geometry, "miss_m" is the median
            error in metres. "table_accuracy" and "table_log_prob" score a baseline: the smoothed
            destination counts of the training trips through the last observed link.
        """
        test_trips = Trips(self.network, trips)
        network = self.network
        if not all(0 <= fraction <= 1 for fraction in shares):
            raise ValueError(f"shares must lie between 0 and 1, not {shares}")
        destinations = test_trips.od_pairs.destinations
        table = defaultdict(list, seen=list(shares))
        models: dict[str, Callable[[Array], Array]] = {"": self.destinations}
        if self.passages is not None:
            models["table_"] = self._destination_predictor.predict_from_counts
        for fraction, (prefix, predict) in product(shares, models.items()):
            predictions = np.empty(len(test_trips), int)
            true_probabilities = np.empty(len(test_trips))
            for i, destination in enumerate(destinations):
                probabilities = predict(test_trips[i][: max(1, int(fraction * len(test_trips[i])))])
                predictions[i] = probabilities.argmax()
                true_probabilities[i] = max(probabilities[destination], 1e-300)
            table[f"{prefix}accuracy"].append(float(np.mean(predictions == destinations)))
            table[f"{prefix}log_prob"].append(float(np.log(true_probabilities).mean()))
            if network.geometry is not None and not prefix:
                end_points = project_to_metres(network.geometry[:, 1], network.geographic)
                table["miss_m"].append(
                    float(
                        np.median(
                            np.linalg.norm(
                                end_points[predictions] - end_points[destinations], axis=1
                            )
                        )
                    )
                )
        return dict(table)
