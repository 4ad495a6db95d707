"""Links, the turns between them, and the turns' features."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike

from ..core import validation
from ..core.arrays import Array
from . import access, network_builder, osm
from .factorization import SymbolicFactorization, build_symbolic_factorization
from .geometry import CoordinateSystem, Polylines
from .gmns import Table
from .kernels.graphs import Graph

if TYPE_CHECKING:
    import pandas as pd

MAX_LINKS = 20_000_000

# In the order of the features, or by name.
Weights = ArrayLike | Mapping[str, float]


@dataclass(frozen=True, eq=False)
class Network(validation.Frozen):
    """A road network: links, the turns between them, and the turns' features.

    Build one with `from_tables`, `from_turns`, `from_osmnx` or `fastpirl.read_network`. Every call
    takes links as indices from 0 to n_links − 1; `index` and `label` convert from and to ids.

    Parameters
    ----------
    from_link, to_link : (n_turns,)
        The link that each turn leaves, and the one that it enters.
    features : (n_turns, F)
    n_links : int, optional
        By default the largest index plus one.
    names : list of F str, optional
    link_ids : list of n_links str, optional
        The links' names in the user's tables.
    lengths, seconds : (n_links,), optional
        Lengths in metres, and free-flow travel times.
    geometry : (n_links, 2, 2), optional
        Each link's two ends.
    geographic : bool, default False
        Whether `geometry` is in longitude and latitude, and not in metres.
    shape_points, shape_edges : (n_points, 2) and (n_links + 1,), optional
        For curved streets: link k runs through shape_points[shape_edges[k] : shape_edges[k + 1]].
    node_ids : list of str, optional
    link_nodes : (n_links, 2), optional
        The indices in `node_ids` of each link's first and last node.
    baselines : list of str, optional
        The reference level of each categorical link column, which has no feature.

    Examples
    --------
    >>> import fastpirl as fp
    >>> turns = [0, 0, 1, 2], [1, 2, 3, 3]  # from link 0 to link 3, by link 1 or link 2
    >>> network = fp.roads.Network.from_turns(*turns, features=[[1], [2], [0], [0]])
    >>> network.n_links, network.turn_costs([3.0]).tolist()
    (4, [3.0, 6.0, 0.0, 0.0])
    """

    from_link: Array
    to_link: Array
    features: Array
    _: KW_ONLY
    n_links: int = None  # type: ignore[assignment]
    names: tuple[str, ...] = None  # type: ignore[assignment]
    link_ids: tuple[str, ...] | None = None
    lengths: Array | None = None
    seconds: Array | None = None
    geometry: Array | None = None
    geographic: bool = False
    shape_points: Array | None = None
    shape_edges: Array | None = None
    node_ids: tuple[str, ...] | None = None
    link_nodes: Array | None = None
    baselines: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        max_links = (
            MAX_LINKS
            if self.n_links is None
            else validation.validate_integer("n_links", self.n_links, 1, MAX_LINKS)
        )
        from_link = validation.validate_indices("from_link", self.from_link, max_links)
        to_link = validation.validate_indices("to_link", self.to_link, max_links)
        if len(from_link) != len(to_link) or len(from_link) == 0:
            raise ValueError(
                "from_link and to_link must have the same non-zero length, "
                f"got {len(from_link)} and {len(to_link)}"
            )
        features = validation.validate_array("features", self.features, len(from_link), "F")
        n_links = (
            int(max(from_link.max(), to_link.max())) + 1 if self.n_links is None else max_links
        )
        names = validation.validate_labels("names", self.names, features.shape[1], "feature")
        self._set_fields(
            from_link=from_link, to_link=to_link, features=features, n_links=n_links, names=names
        )
        for name, shape in (("lengths", ()), ("seconds", ()), ("geometry", (2, 2))):
            if getattr(self, name) is not None:
                self._set_fields(
                    **{name: validation.validate_array(name, getattr(self, name), n_links, *shape)}
                )
        if self.lengths is not None:
            validation.validate_rows(
                "links", self.lengths < 0, lambda k: f"link {self.label(k)} has a negative length"
            )
        if self.link_ids is not None:
            self._set_fields(
                link_ids=validation.validate_labels("link_ids", self.link_ids, n_links, "")
            )
        self._validate_geometry_and_nodes()
        keys = self._sorted_turns[0]
        if (is_duplicate := keys[1:] == keys[:-1]).any():
            from_id, to_id = map(self.label, divmod(keys[is_duplicate.argmax()], n_links))
            raise ValueError(f"the turn from link {from_id} to link {to_id} is listed twice")

    def _validate_geometry_and_nodes(self) -> None:
        self._set_fields(baselines=tuple(self.baselines))
        if self.shape_points is not None or self.shape_edges is not None:
            points = validation.validate_array("shape_points", self.shape_points, "n", 2)
            offsets = validation.validate_array("shape_edges", self.shape_edges, self.n_links + 1)
            offsets = validation.validate_indices("shape_edges", offsets, len(points) + 1)
            if (np.diff(offsets) < 2).any():
                raise ValueError("shape_edges must give each link at least two points")
            self._set_fields(shape_points=points, shape_edges=offsets)
        if self.node_ids is not None or self.link_nodes is not None:
            ids = validation.validate_labels(
                "node_ids", self.node_ids, np.asarray(self.node_ids).size, ""
            )
            node_indices = validation.validate_array(
                "link_nodes", self.link_nodes, self.n_links, 2
            ).ravel()
            nodes = validation.validate_indices("link_nodes", node_indices, len(ids))
            self._set_fields(node_ids=ids, link_nodes=nodes.reshape(-1, 2))

    @classmethod
    def from_turns(
        cls, from_link: ArrayLike, to_link: ArrayLike, features: ArrayLike, **options: Any
    ) -> Network:
        """From the turns' links (n_turns,) and `features` (n_turns, F); `options` are as in `Network`."""
        return cls(from_link, to_link, features, **options)  # type: ignore[arg-type]

    @classmethod
    def from_tables(
        cls,
        links: Table,
        nodes: Table,
        *,
        per_km: Sequence[str] = (),
        per_link: Sequence[str] = (),
        crs: CoordinateSystem | None = None,
        config: Table | None = None,
        movements: Table | None = None,
        use: str | None = access.DEFAULT_USE,
        use_groups: Table | None = None,
    ) -> Network:
        """From DataFrames or dicts of columns; `fastpirl.read_network` reads them from files.

        Parameters
        ----------
        links : table
            With link_id, from_node, to_node and length_m, or as in GMNS. Its road_class, speed,
            geometry, directed and allowed_uses are used too.
        nodes : table
            With node_id, and lon and lat, or x and y. No route passes through a node whose
            node_type is centroid.
        per_km, per_link : list of str, optional
            Further link columns to use as features: per kilometre (such as lanes), or once per link
            (such as a time or a toll).
        crs : optional
            The coordinate system of x and y, in any form that pyproj takes.
        config : dict or table, optional
            GMNS's long_length, speed and crs.
        movements : table, optional
            GMNS's node_id, ib_link_id and ob_link_id. At these nodes, other turns are banned.
        use : str or None, default "auto"
            Closes the links and movements whose allowed_uses excludes it. None closes none.
        use_groups : table, optional
            GMNS's use_group and uses.
        """
        use_filter = access.UseFilter(use, use_groups)
        return cls(
            **network_builder.build_network_fields(
                links, nodes, per_km, per_link, crs, use_filter, config, movements
            )
        )

    @classmethod
    def from_osmnx(
        cls, graph: osm.MultiDiGraph, *, per_km: Sequence[str] = (), per_link: Sequence[str] = ()
    ) -> Network:
        """From an OSMnx graph, projected or not. A link's id is "u-v-key".

        Road classes, speeds and lanes in the link's direction become features. `per_km` and `per_link`
        name more of the edges' attributes, as in `from_tables`.
        """
        requested_columns = network_builder.validate_column_names(
            "per_km", per_km
        ) + network_builder.validate_column_names("per_link", per_link)
        links, nodes = osm.extract_tables(graph, requested_columns)
        crs = graph.graph.get("crs")
        ordinal_columns = ("speed", "lanes")
        use_filter = access.UseFilter(None, None)
        return cls(
            **network_builder.build_network_fields(
                links, nodes, per_km, per_link, crs, use_filter, ordinal_columns=ordinal_columns
            )
        )

    def without(self, links: ArrayLike) -> Network:
        """The network with these links closed: no turn enters or leaves them. Indices stay as they are."""
        closed_links = validation.validate_indices("links", links, self.n_links)
        is_open = ~(np.isin(self.from_link, closed_links) | np.isin(self.to_link, closed_links))
        return replace(
            self,
            from_link=self.from_link[is_open],
            to_link=self.to_link[is_open],
            features=self.features[is_open],
        )

    @property
    def ids(self) -> Sequence[str]:
        """`link_ids` or, without them, the indices as text."""
        return self.link_ids or list(map(str, range(self.n_links)))

    @cached_property
    def _id_index(self) -> pd.Index:
        import pandas as pd

        return pd.Index(self.ids)

    def find_link_indices(self, link_ids: Iterable[Hashable]) -> Array:
        """(n,): like `index` for a list of ids, but −1 for those that the network lacks."""
        texts = ["-".join(map(str, k)) if isinstance(k, tuple) else str(k) for k in link_ids]
        return np.asarray(self._id_index.get_indexer(texts))

    def index(self, link_ids: Any) -> Any:
        """The index of a link's id, or an array of them for a list of ids.

        Ids are compared as text. In a list, OSMnx's (u, v, key) stands for "u-v-key".
        """
        is_scalar = isinstance(link_ids, str) or not np.iterable(link_ids)
        ids = [link_ids] if is_scalar else list(link_ids)
        if (is_unknown := (indices := self.find_link_indices(ids)) < 0).any():
            raise ValueError(f"the network has no link {ids[is_unknown.argmax()]}")
        return int(indices[0]) if is_scalar else indices

    def label(self, link: Any) -> Any:
        """The id of the link with this index, or a list for several. Without `link_ids`, it is the index."""
        if np.ndim(link):
            return list(map(self.label, validation.validate_indices("links", link, self.n_links)))
        return str(link) if self.link_ids is None else self.link_ids[link]

    @property
    def lines(self) -> Polylines:
        """The links' shapes: link k runs through lines.points[lines.edges[k] : lines.edges[k + 1]]."""
        if self.shape_points is not None and self.shape_edges is not None:
            return Polylines(self.shape_points, self.shape_edges)
        if self.geometry is None:
            raise ValueError("the network has no geometry")
        return Polylines.from_endpoints(self.geometry)

    @cached_property
    def _sorted_turns(self) -> tuple[Array, Array]:
        keys = self.from_link * self.n_links + self.to_link
        order = np.argsort(keys, kind="stable")
        return keys[order], order

    def turns(self, before: Array, after: Array) -> Array:
        """(n,): the index of the turn from each link of `before` (n,) to that of `after`, or −1."""
        keys, order = self._sorted_turns
        query_keys = before * self.n_links + after
        indices = np.minimum(np.searchsorted(keys, query_keys), len(keys) - 1)
        return np.where(keys[indices] == query_keys, order[indices], -1)

    def turn_costs(self, weights: Weights, effects: ArrayLike | None = None) -> Array:
        """(n_turns,): each turn's cost under `weights`, (F,) or by name, plus `effects` (n_turns,)."""
        # A pandas Series is not a Mapping, but has keys.
        by_name = dict(cast(Mapping[str, float], weights)) if hasattr(weights, "keys") else {}
        if any(isinstance(name, str) for name in by_name):
            if mismatched := sorted(set(by_name) ^ set(self.names), key=str):
                reason = "lack" if mismatched[0] in self.names else "have the unknown feature"
                raise ValueError(
                    f"weights {reason} {mismatched[0]!r}; the features are {', '.join(self.names)}"
                )
            weights = [by_name[name] for name in self.names]
        with np.errstate(over="ignore", invalid="ignore"):
            costs = np.einsum(
                "tf,f->t",
                self.features,
                validation.validate_array("weights", weights, len(self.names)),
            )
        if effects is not None:
            costs += validation.validate_array("effects", effects, len(costs))
        if not (np.abs(costs) < 1e12).all():
            raise ValueError(
                f"turn costs must have magnitudes below 1e12, got {np.abs(costs).max():.3g}; "
                "scale the weights down"
            )
        return costs

    @cached_property
    def graph(self) -> Graph:
        """The turns into and out of each link, in the layout of the kernels."""

        def group_turns(links: Array) -> tuple[Array, Array]:
            offsets = np.append(0, np.bincount(links, minlength=self.n_links).cumsum())
            return offsets, np.argsort(links, kind="stable")

        from_link = np.array(self.from_link)
        to_link = np.array(self.to_link)
        return Graph(from_link, to_link, *group_turns(from_link), *group_turns(to_link))

    @cached_property
    def symbolic_factorization(self) -> SymbolicFactorization:
        """The symbolic sparse factorisation, which all sums over routes share."""
        return build_symbolic_factorization(
            self.from_link, self.to_link, self.n_links, self.geometry
        )
