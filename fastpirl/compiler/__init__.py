"""Compilation of a policy and its cost terms into the input of the kernels."""
