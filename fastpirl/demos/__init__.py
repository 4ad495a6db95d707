"""Demonstrations: the `Demo` class, its reader, and preprocessing."""
