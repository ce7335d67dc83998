"""`python -m range_e3`, which torchrun needs."""

from range_e3.cli import main

main()
