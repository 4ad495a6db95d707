"""File input and output: tables, and HDF5 result files."""
