"""Compiled rollouts and costs: arrays in, arrays out, no validation and no I/O."""
