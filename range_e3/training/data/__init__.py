"""The data of a run: its files, its sets, its survey and its batches."""
