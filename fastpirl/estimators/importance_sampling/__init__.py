"""Maximum likelihood by adaptive importance sampling, with Gaussian mixture proposals."""
