"""Flags and config files, from the dataclasses that define the options."""

import sys
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, Namespace, set_parsing_settings

from data_lmdb import InputError, ReadOptions
from range_e3.config import ModelConfig
from range_e3.training import DataConfig, RunConfig, TrainConfig


class Parser(ArgumentParser):
    """Takes --energy-key and --energy_key alike, and lets flags override a config file wherever they stand."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        super().__init__(*arguments, **options)

    def parse_args(self, args: Sequence[str] | None = None, *more: Any, **options: Any) -> Namespace:  # type: ignore[override]
        known = {flag.replace("_", "-"): flag for flag in self._option_string_actions}
        configs: list[str] = []
        others: list[str] = []
        words = iter(sys.argv[1:] if args is None else args)
        for word in words:
            flag, equals, value = word.partition("=")
            word = known.get(flag.replace("_", "-"), flag) + equals + value
            if flag == "--config":
                configs += [word] if equals else [word, next(words, "")]
            else:
                others.append(word)
        return super().parse_args(configs + others, *more, **options)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message}\n`{self.prog} --help` lists the options.")


def add_read_options(parser: ArgumentParser) -> None:
    """As flags that are None unless given."""
    described = Parser()
    described.add_class_arguments(ReadOptions)
    helps = {action.dest: action.help for action in described._actions}
    special: dict[str, dict[str, Any]] = {
        "ignore_cell": {"type": bool | None, "nargs": "?", "const": True, "metavar": "true|false"},
        "relative_to": {"type": tuple[str, ...] | None, "metavar": "[KEY,...]"},
    }
    for name in (field.name for field in fields(ReadOptions)):
        parser.add_argument(f"--{name.replace('_', '-')}", help=helps[name], **special.get(name, {}))


def read_options(arguments: Namespace) -> ReadOptions:
    given = {field.name: arguments[field.name] for field in fields(ReadOptions)}
    return ReadOptions(**{name: value for name, value in given.items() if value is not None})


def add_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("--config", action="config", help="a YAML file of the options below")
    parser.add_class_arguments(RunConfig)


def run_config(arguments: Namespace) -> RunConfig:
    return RunConfig(
        data=DataConfig(**arguments.data.as_dict()),
        model=ModelConfig(**arguments.model.as_dict()),
        train=TrainConfig(**arguments.train.as_dict()),
        out=arguments.out,
        seed=arguments.seed,
    )
