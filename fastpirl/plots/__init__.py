"""Figures of results. They need the `plot` extra, and use no global Matplotlib state."""

from importlib.util import find_spec

if not find_spec("matplotlib"):
    raise ModuleNotFoundError("figures need Matplotlib: pip install matplotlib")
