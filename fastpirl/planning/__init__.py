"""Planning and sampling of movements under a learned cost."""
