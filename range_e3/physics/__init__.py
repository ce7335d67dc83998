"""Terms of the energy that follow a fixed law."""
