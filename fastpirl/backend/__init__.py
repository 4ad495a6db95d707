"""Vector lanes, threads and the compile cache: all use of Numba's and llvmlite's internals."""
