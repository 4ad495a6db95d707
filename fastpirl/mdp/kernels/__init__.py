"""Compiled backward and forward passes of soft value iteration."""
