"""Flags and config files, from the dataclasses that define the options."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace, get_loader, set_parsing_settings

from data_lmdb import InputError, ReadOptions, Structure, open_data
from range_e3.md import MdConfig, Observables
from range_e3.model.config import ModelConfig
from range_e3.model.force_field import ForceField
from range_e3.model.model_file import load
from range_e3.model.reading import reading_for
from range_e3.model.warm_start import inherited_options
from range_e3.training import DataConfig, RunConfig, TrainConfig
from range_e3.training.run_folder import RunFolder

_OPTIONS = [
    option for section in (DataConfig, ModelConfig, TrainConfig, MdConfig, Observables) for option in fields(section)
]
_SWITCHES = {option.name for option in _OPTIONS if option.type in (bool, bool | None)}
_INTEGERS = {option.name for option in _OPTIONS if option.type in (int, int | None)}
_LISTS = {option.name for option in _OPTIONS if "tuple" in str(option.type)} | {"seeds", "gaps"}


class Parser(ArgumentParser):
    """Takes options as people type them, and lets flags override a config file wherever they stand."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        set_parsing_settings(docstring_parse_attribute_docstrings=True)
        super().__init__(*arguments, **options)

    def parse_args(self, args: Sequence[str] | None = None, *more: Any, **options: Any) -> Namespace:  # type: ignore[override]
        words = self._tidied(sys.argv[1:] if args is None else args)
        arguments = super().parse_args(words, *more, **options)
        if start := arguments.get("train.warm_start"):  # what is not given follows the trained model
            if stored := RunFolder(arguments.out).stored_options():  # a run that continues no longer needs that file
                inherited, dtype = stored["model"], stored["train"]["dtype"]
            else:
                trained = load(start)
                inherited, dtype = inherited_options(trained), str(trained.dtype).removeprefix("torch.")
            self.set_defaults({f"model.{name}": value for name, value in inherited.items()} | {"train.dtype": dtype})
            arguments = super().parse_args(words, *more, **options)
        return arguments

    def _tidied(self, args: Sequence[str]) -> list[str]:
        known = {flag.replace("_", "-"): flag for flag in self._option_string_actions}
        configs: list[str] = []
        others: list[str] = []
        waiting = list(args)
        while waiting:
            word = waiting.pop(0)
            spelled, equals, value = word.partition("=")
            spelled = spelled.replace("_", "-")
            flag = known.get(spelled) or known.get(spelled.replace("--", "--data.", 1))  # as `prepare` has them
            if flag is None or self._option_string_actions[flag].nargs in (0, "+") or "print" in flag:
                others.append(word)
                continue
            name, following = flag.replace("-", "_").rpartition(".")[2].lstrip("_"), [*waiting, "--"][0]
            if not equals and name in _SWITCHES and following.lower() not in ("true", "false", "null"):
                value = "true"
            elif not equals and following.startswith("--"):
                self.error(f"{flag} needs a value.")
            elif not equals:
                value = waiting.pop(0)
            if flag == "--config" and Path(value).is_file():
                value = self._tidied_file(value)
            elif name in _LISTS and not value.startswith("[") and value != "null":
                value = f"[{value}]"
            elif name in _INTEGERS:
                value = _whole(value)
            (configs if flag == "--config" else others).append(f"{flag}={value}")
        return configs + others

    def _tidied_file(self, path: str) -> str:
        """A config file's content, with the liberties that flags have."""
        names = {part for flag in self._option_string_actions for part in flag.lstrip("-").split(".")}

        def tidied(key: Any, value: Any) -> tuple[Any, Any]:
            key = spelled if (spelled := str(key).replace("-", "_")) in names else key
            if isinstance(value, dict) and key not in ("grid", "variants"):
                return key, dict(tidied(*entry) for entry in value.items())
            if key in _LISTS and isinstance(value, str | int | float):
                return key, read(f"[{value}]")
            return key, int(value) if key in _INTEGERS and isinstance(value, float) and value.is_integer() else value

        read = get_loader("yaml")
        try:
            content = read(Path(path).read_text(encoding="utf-8-sig"))
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            self.error(f"{path} is not valid YAML ({' '.join(str(error).split())}).")
        if not isinstance(content, dict | None):
            self.error(f"{path} must hold keys and values, such as `seed: 1`.")
        return yaml.safe_dump(tidied("", content or {})[1], default_flow_style=True, sort_keys=False)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if "Union subtypes" in message:  # say what was expected, without the account of each alternative
            lines = [line.strip(" -") for line in message.splitlines()]
            wanted = [line for line in lines if line.startswith("Expected") and "NoneType" not in line]
            given = [line for line in lines if line.startswith("Given value:")]
            message = " ".join([lines[0], *(f"{line}, or null." for line in wanted[:1]), *given[:1]])
        raise InputError(f"{message}\n`{self.prog} --help` lists the options.")


def _whole(text: str) -> str:
    """1e6 as 1000000."""
    with suppress(ValueError):
        if not text.isdecimal() and float(text).is_integer():
            return str(int(float(text)))
    return text


def add_read_options(parser: ArgumentParser, only: Sequence[str] = ()) -> None:
    """As flags that are None unless given."""
    described = Parser()
    described.add_class_arguments(ReadOptions)
    helps = {action.dest: action.help for action in described._actions}
    special: dict[str, dict[str, Any]] = {
        "ignore_cell": {"type": bool | None, "metavar": "[true|false]"},
        "relative_to": {"type": tuple[str, ...] | None, "metavar": "[KEY,...]"},
        "label_keys": {"type": dict[str, str] | None, "metavar": "{LABEL: KEY}"},
        "label_units": {"type": dict[str, str] | None, "metavar": "{LABEL: UNIT}"},
    }
    for name in only or [field.name for field in fields(ReadOptions)]:
        parser.add_argument(f"--{name.replace('_', '-')}", help=helps[name], **special.get(name, {}))


def read_options(arguments: Namespace) -> ReadOptions:
    given = {field.name: arguments[field.name] for field in fields(ReadOptions)}
    return ReadOptions(**{name: value for name, value in given.items() if value is not None})


def open_for(model: ForceField, path: str, arguments: Namespace, require_labels: bool = True) -> Sequence[Structure]:
    """Data for a trained model: read as its training data was, unless flags say otherwise."""
    given = {field.name: arguments[field.name] for field in fields(ReadOptions)}
    return open_data(path, reading_for(model, path, **given), require_labels)


def add_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("--config", action="config", help="a YAML file of the options below")
    parser.add_class_arguments(RunConfig)


def md_config(arguments: Namespace) -> MdConfig:
    options = {field.name: arguments[field.name] for field in fields(MdConfig) if field.name != "observe"}
    return MdConfig(**options, observe=Observables(**arguments.observe.as_dict()))


def run_config(arguments: Namespace) -> RunConfig:
    return RunConfig(
        data=DataConfig(**arguments.data.as_dict()),
        model=ModelConfig(**arguments.model.as_dict()),
        train=TrainConfig(**arguments.train.as_dict()),
        out=arguments.out,
        seed=arguments.seed,
    )
