"""Parsing of tabular files, and CSV output."""
