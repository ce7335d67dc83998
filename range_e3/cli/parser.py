"""A parser that takes options as people type them. It turns text into values; the library checks those."""

import json
import sys
from argparse import SUPPRESS, Action
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, get_origin

import yaml
from jsonargparse import ArgumentParser, DefaultHelpFormatter, Namespace, get_loader

from data_lmdb import InputError
from range_e3.options import Option, plain
from range_e3.recipes import RECIPES

_read_yaml = get_loader("yaml")


class _Help(DefaultHelpFormatter):
    """Each flag's text and default. The placeholder of its value says enough of the type."""

    def _get_help_string(self, action: Action) -> str:
        text = action.help or ""
        if action.default in (None, SUPPRESS) or action.nargs == 0:
            return text
        return f"{text} [default: {shown(action.default).replace('%', '%%')}]"


def shown(value: Any) -> str:
    """As a user would type it."""
    return value if isinstance(value, str) else json.dumps(plain(value), separators=(",", ":"))


class Parser(ArgumentParser):
    """`-` and `_` are the same in a name, and flags override a config file wherever they stand."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, formatter_class=_Help, **settings)
        self.switches: set[str] = set()  # flags that mean true if no value follows

    def add_option(self, flag: str, option: Option, **settings: Any) -> None:
        """A flag whose text is read to suit the option's type. `settings` are those of `add_argument`."""
        if bool in option.alternatives:
            self.switches.add(flag)
        self.add_argument(flag, type=partial(_value, option), metavar=_placeholder(option), **settings)

    def add_list(self, flag: str, element: type, default: Sequence[Any], help: str) -> None:
        """A flag of a script's own that takes `1,2` or `[1,2]`."""
        option = Option(flag.lstrip("-"), tuple[element, ...])  # type: ignore[valid-type]

        def checked(given: Any) -> list[Any]:
            return list(option.checked(_value(option, given)))

        self.add_argument(flag, type=checked, metavar=_placeholder(option), default=list(default), help=help)

    def parse_args(self, args: Sequence[str] | None = None, *more: Any, **settings: Any) -> Namespace:  # type: ignore[override]
        return super().parse_args(self._tidied(sys.argv[1:] if args is None else args), *more, **settings)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise InputError(f"{message}\n`{self.prog} --help` lists the options.")

    def _tidied(self, args: Sequence[str]) -> list[str]:
        """Each flag in its own spelling and joined to its value, with the config files first."""
        config_files: list[str] = []
        others: list[str] = []
        waiting = list(args)
        while waiting:
            word = waiting.pop(0)
            spelled, equals, value = word.partition("=")
            flag = self._flag_with_value(spelled)
            if flag is None:
                others.append(word)
                continue
            if not equals:
                value = self._take_value(flag, waiting)
            if flag == "--config":
                config_files.append(f"{flag}={self._config_text(value)}")
            else:
                others.append(f"{flag}={value}")
        return config_files + others

    def _flag_with_value(self, spelled: str) -> str | None:
        """The flag that is meant, if it takes exactly one value."""
        known = {
            flag.replace("_", "-"): flag for flag, action in self._option_string_actions.items() if action.nargs is None
        }
        spelled = spelled.replace("_", "-")
        as_in_prepare = spelled.replace("--", "--data.", 1)
        return known.get(spelled) or known.get(as_in_prepare)

    def _take_value(self, flag: str, waiting: list[str]) -> str:
        following = waiting[0] if waiting else "--"
        if flag in self.switches and following.lower() not in ("true", "false", "null"):
            return "true"
        if following.startswith("--"):
            self.error(f"{flag} needs a value.")
        return waiting.pop(0)

    def _config_text(self, name: str) -> str:
        """The content of a config file or an installed recipe, with its keys spelled as the flags are."""
        path = Path(name) if Path(name).is_file() else RECIPES.get(name)
        if path is None:
            return name  # jsonargparse takes it for YAML, or says that there is no such file
        try:
            content = _read_yaml(path.read_text(encoding="utf-8-sig"))
        except (yaml.YAMLError, UnicodeDecodeError) as error:
            self.error(f"{path} is not valid YAML ({' '.join(str(error).split())}).")
        if not isinstance(content, dict | None):
            self.error(f"{path} must hold keys and values, such as `seed: 1`.")
        return yaml.safe_dump(self._respelled(content or {}), default_flow_style=True, sort_keys=False)

    def _respelled(self, section: dict[Any, Any]) -> dict[Any, Any]:
        names = {part for action in self._actions for part in action.dest.split(".")}
        respelled = {}
        for key, value in section.items():
            name = str(key).replace("-", "_")
            is_section = isinstance(value, dict) and name not in ("grid", "variants")
            respelled[name if name in names else key] = self._respelled(value) if is_section else value
        return respelled


def _value(option: Option, given: Any) -> Any:
    """From a flag's text, or from what a config file holds."""
    if given is None or given == "null":
        return None
    if _is_list(option) and not isinstance(given, list | tuple):
        given = given if str(given).startswith("[") else f"[{given}]"
    if not isinstance(given, str) or _is_text(option):
        return plain(given.as_dict() if isinstance(given, Namespace) else given)
    try:
        return _read_yaml(given)
    except yaml.YAMLError:
        return given  # the library says what it expected


def _is_list(option: Option) -> bool:
    return any(get_origin(kind) is tuple for kind in option.alternatives)


def _is_text(option: Option) -> bool:
    return any(kind is str or get_origin(kind) is Literal for kind in option.alternatives)


def _placeholder(option: Option) -> str:
    """What stands for the value in the help."""
    first = option.alternatives[0]
    if get_origin(first) is Literal:
        return "|".join(map(str, first.__args__))
    if _is_list(option):
        return "A,B,..."
    return {bool: "[true|false]", int: "N", float: "X", str: "TEXT"}.get(first, "VALUE")
