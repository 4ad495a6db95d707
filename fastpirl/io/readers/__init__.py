"""Readers of obstacles, road networks and trips."""
