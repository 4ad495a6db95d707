"""Features of a path, one file each, with their values and gradients."""
