"""Tables, plots and descriptions, for people."""
