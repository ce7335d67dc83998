"""What training, MD and studies share: a folder that can be resumed, signals, and ranks."""
