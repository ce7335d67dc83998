"""The runs that a study consists of."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from data_lmdb import InputError
from data_lmdb.errors import located
from range_e3.cli.parser import Parser, add_run_options, run_config
from range_e3.model.config import FITTED_OPTIONS
from range_e3.training import RunConfig
from range_e3.training.run_folder import FREE_OPTIONS

MOST_CELLS = 10_000
Variants = Mapping[str, Mapping[str, Any]]
"""A name, and the options in which it differs from the recipe, such as {"model.masters": 4}."""


class Cell(NamedTuple):
    """One variant with one seed."""

    variant: str
    config: RunConfig

    @property
    def folder(self) -> Path:
        return Path(self.config.out)

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    @property
    def failure(self) -> Path:
        """Holds the last line of the log, if the latest attempt failed."""
        return self.folder.with_suffix(".failed")

    @property
    def finished(self) -> bool:
        return (self.folder / "summary.json").is_file()


def grid_variants(variants: Variants, grid: Mapping[str, Sequence[Any]]) -> Variants:
    """Each named variant with each combination of the grid's values."""
    _limit(max(len(variants), 1) * prod(map(len, grid.values())))
    result = {}
    for (name, options), *values in product(variants.items() or [("", {})], *grid.values()):
        chosen = dict(zip(grid, values, strict=True))
        if both := sorted(chosen.keys() & options.keys()):
            raise InputError(f"{both[0]} is set both by the grid and by the variant {name!r}. Keep one.")
        settings = [f"{key.partition('.')[2]}={value}" for key, value in chosen.items()]
        result[", ".join(filter(None, [name, *settings])) or "recipe"] = {**options, **chosen}
    if not result:
        raise InputError("An option of the grid has no values. Give at least one, or remove it.")
    return result


def plan(recipe: RunConfig, variants: Variants, seeds: Sequence[int]) -> list[Cell]:
    """Seed by seed, so that a study that is cut short has every variant.

    A cell's folder is named after its options and the content of its data, so an old result never passes for a new one.
    """
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds is {list(seeds)}, but must hold at least one seed, and none twice.")
    _limit(len(variants) * len(seeds))
    parser = Parser(prog="range-e3 train")
    add_run_options(parser)

    @cache
    def content(path: str) -> str:
        inside = [file for name in ("manifest.json", "model.safetensors") if (file := Path(path, name)).is_file()]
        with (inside[0] if inside else Path(path)).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    configs, folders = {}, {}
    for name, changes in variants.items():
        options = asdict(recipe)
        with located(f"The variant {name!r}"):
            for key, value in changes.items():
                section, _, option = key.partition(".")
                if section not in ("data", "model", "train") or option not in options[section]:
                    raise InputError(f"{key} is not an option. Write data.NAME, model.NAME or train.NAME.")
                options[section][option] = value
            configs[name] = run_config(parser.parse_object(options))
        # Every value counts, the defaults too: a result from before a default changed is another result.
        identity = {
            "data": asdict(configs[name].data),
            "model": configs[name].model.resolved(**dict.fromkeys(FITTED_OPTIONS)),
            "train": asdict(configs[name].train),
        }
        paths = [("data", option) for option in FREE_OPTIONS["data"]] + [("train", "warm_start")]
        for section, option in paths:
            if path := identity[section].get(option):
                identity[section][option] = content(path)
        for option in FREE_OPTIONS["train"]:
            identity["train"].pop(option, None)
        digest = hashlib.sha256(json.dumps([name, identity], sort_keys=True).encode()).hexdigest()[:8]
        folders[name] = Path(
            recipe.out, f"{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-')[:60] or 'variant'}-{digest}"
        )
    return [
        Cell(name, replace(config, seed=seed, out=str(folders[name] / f"seed-{seed}")))
        for seed in seeds
        for name, config in configs.items()
    ]


def _limit(cells: int) -> None:
    if cells > MOST_CELLS:
        raise InputError(f"The study has {cells:,} runs or more, past the limit of {MOST_CELLS:,}. Split it up.")
