"""The installed config files. `range-e3 train --config cumulene` takes one by its name."""

from pathlib import Path

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}
