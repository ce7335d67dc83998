"""Write a trained mace-torch model as plain arrays, for `range-e3 import-mace`.

Run it with the Python of your MACE environment, which cannot import range_e3. So it runs the exporter by its path.
"""

import runpy
from pathlib import Path

EXPORTER = Path(__file__).resolve().parents[1] / "range_e3" / "model" / "mace_import" / "exporter.py"


def main() -> None:
    runpy.run_path(str(EXPORTER), run_name="__main__")


if __name__ == "__main__":
    main()
