"""Argument validation, result types, and the iteration loop that records and resumes runs."""
