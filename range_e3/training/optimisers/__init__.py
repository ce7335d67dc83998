"""They take the gradient of all weights as one vector."""
