"""Settings from a recipe or a YAML file, and `key=value` overrides."""

import difflib
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from conf.errors import InputError
from conf.migrations import current_key
from conf.recipe_table import recipe_files
from conf.schema import Rules, Settings, StoredSettings, Value

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Rules, Value]]:
    """Yields each setting's dotted key, its rules and its value."""
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.metadata["rules"], list(value) if isinstance(value, tuple) else value


def flatten(settings: Settings) -> StoredSettings:
    """Returns the form in which settings are stored, and which `restore` reads."""
    return {key: value for key, _, value in walk(settings)}


def restore(values: Mapping[str, object]) -> Settings:
    """Migrates and checks `values`. A key that they lack gets its default."""
    config = OmegaConf.structured(Settings)
    for node in (config, *filter(OmegaConf.is_dict, config.values())):
        OmegaConf.set_readonly(node, False)  # OmegaConf would keep frozen dataclasses frozen
    for key, value in values.items():
        _assign(config, current_key(key), value)
    settings = OmegaConf.to_object(config)
    assert isinstance(settings, Settings)
    _check(settings)
    return settings


def override(settings: Settings, overrides: Sequence[str]) -> Settings:
    values = flatten(settings)
    for text in overrides:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"'{text}' is not a setting: write it as key=value.")
        values[current_key(key.strip())] = None if value in ("null", "") else value
    return restore(values)


def is_override(text: str) -> bool:
    key, equals, _ = text.partition("=")
    return bool(equals) and current_key(key.strip()) in _DEFAULTS


def load(recipe: str | None, overrides: Sequence[str] = ()) -> Settings:
    """Returns checked settings.

    `recipe` is the name of a shipped recipe, the path of a YAML file, or None for the defaults.
    """
    return override(restore(_read_recipe(recipe) if recipe else {}), overrides)


def _read_recipe(recipe: str) -> dict[str, object]:
    shipped = recipe_files()
    path = shipped.get(recipe, Path(recipe))
    values = _read_yaml(path) if path.is_file() else {"recipe": recipe}
    if (base := str(values.pop("recipe", Settings.recipe))) not in shipped:
        raise InputError(f"There is no recipe or file '{base}'; the recipes are {', '.join(sorted(shipped))}.")
    inherited = {"recipe": base} if base == recipe else _read_recipe(base)
    return {**inherited, **values}


def _read_yaml(path: Path) -> dict[str, object]:
    try:
        document = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold keys and values, such as 'train: {{steps: 100}}'.")
    values: dict[str, object] = {}
    for key, value in document.items():
        if isinstance(value, dict):
            values |= {f"{key}.{inner}": item for inner, item in value.items()}
        else:
            values[str(key)] = value
    return values


_DEFAULTS = flatten(Settings())
_LISTS = {key for key, value in _DEFAULTS.items() if isinstance(value, list)} | {"chat.stop"}  # that one may be unset


def _assign(config: DictConfig, key: str, value: object) -> None:
    if key not in _DEFAULTS:
        same_ending = [known for known in _DEFAULTS if known.endswith(f".{key}")]
        nearest = same_ending or difflib.get_close_matches(key, _DEFAULTS, n=1, cutoff=0)
        raise InputError(f"There is no setting '{key}'; did you mean '{nearest[0]}'?")
    typed = value
    if isinstance(value, str):
        if key in _LISTS:
            typed = [item.strip(" '\"") for item in value.strip("[]").split(",") if item.strip()]
        else:
            typed = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # a user's text is never interpolated
    try:
        OmegaConf.update(config, key, typed, merge=False)
    except OmegaConfBaseException as error:
        raise InputError(f"{key}={value} is not valid: {str(error).splitlines()[0]}.") from None


def _check(settings: Settings) -> None:
    for key, rules, value in walk(settings):
        if value is not None and rules.choices and value not in rules.choices:
            raise InputError(f"{key}={value} is not valid: use one of {', '.join(rules.choices)}.")
        if not isinstance(value, int | float):
            continue
        if rules.low is not None and not (math.isfinite(value) and value >= rules.low):
            raise InputError(f"{key}={value} is not valid: use a finite number of at least {rules.low:g}.")
        if rules.high is not None and value > rules.high:
            raise InputError(f"{key}={value} is not valid: use at most {rules.high:g}.")
    try:
        "a".encode(settings.data.encoding)
    except (LookupError, ValueError):
        raise InputError(f"data.encoding={settings.data.encoding} is not valid: use a name such as cp1252.") from None
    replicas = settings.serve.replicas
    if not re.fullmatch(r"[1-9][0-9]{0,3}(-[1-9][0-9]{0,3})?", replicas) or operator.gt(*settings.serve.replica_range):
        raise InputError(f"serve.replicas={replicas} is not valid: use a number from 1, or a range such as 1-4.")
    gpus, is_relayed = settings.serve.gpus or 0, settings.engine.name == "vllm"
    if gpus > 1 and not (is_relayed and gpus == int(gpus)):
        raise InputError(f"serve.gpus={gpus:g} is not valid: use at most 1, or a whole number with engine.name=vllm.")
    if is_relayed and settings.chat.share_base:
        raise InputError("chat.share_base=true is not valid with engine.name=vllm, which serves merged weights.")
    if settings.quant.method == "distil" and settings.chat.share_base:
        raise InputError("quant.method=distil is not valid with chat.share_base=true, whose base is the same for all.")
    if settings.quant.distilled and settings.quant.method != "distil":
        raise InputError("quant.distilled is only valid with quant.method=distil.")
    for key, text in (("template", settings.chat.template), ("reward_template", settings.chat.reward_template)):
        if text is not None and "{{" not in text:
            raise InputError(f"chat.{key} prints nothing of the messages: give the template's text, not a file's name.")
    if settings.watch.webhook is not None and not re.fullmatch(r"(?i)https?://[^\s/]+\S*", settings.watch.webhook):
        raise InputError("watch.webhook is not valid: use an http:// or https:// URL.")
    if settings.name is not None and not NAME.fullmatch(settings.name):
        raise InputError(f"name={settings.name} is not valid: use up to 63 letters, digits, '.', '_' or '-'.")
