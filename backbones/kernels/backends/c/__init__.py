"""Programs as C, with channels in the lanes of a vector."""
