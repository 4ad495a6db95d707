"""Compiled sums and searches over routes."""
