"""The options and the model that a run begins with: a new one, or a trained one that is adapted."""
