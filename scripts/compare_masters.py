"""The same as `range-e3 compare`."""

from range_e3.cli import compare, run_command


def main() -> None:
    run_command(compare)


if __name__ == "__main__":
    main()
