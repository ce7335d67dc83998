"""Open a data set, and load it in batches."""
