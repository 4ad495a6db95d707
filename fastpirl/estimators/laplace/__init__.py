"""Paths that are seen through noise, by Gaussian models around each demo."""
