"""Parameter sweeps, with one file per case, on one machine or a cluster."""
