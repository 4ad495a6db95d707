"""Maps from parameters to paths, one file each."""
