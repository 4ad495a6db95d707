"""Storage of results in HDF5 files."""
