"""Optimal-control solvers. `selection.select_solver` maps a method's name to one."""
