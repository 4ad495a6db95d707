"""Outlier detection and standard errors."""
