"""Rigid-body trees read from URDF."""
