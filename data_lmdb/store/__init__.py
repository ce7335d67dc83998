"""Data sets: what every one offers, and folders of LMDB shards."""
