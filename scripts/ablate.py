"""The same as `range-e3 ablate`."""

from range_e3.cli import ablate, run_command


def main() -> None:
    run_command(ablate)


if __name__ == "__main__":
    main()
