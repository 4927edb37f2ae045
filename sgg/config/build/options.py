"""An open node of the config to the options of the part that it belongs to."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from sgg.structures.errors import ConfigError, suggest


def read_options(
    options_type: type[Any],
    node: Mapping[str, Any],
    *,
    key: str,
    owner: str,
    inherited: Mapping[str, Any] | None = None,
) -> Any:
    """Fill the dataclass `options_type` from the `node` at `key`, laid over `inherited`."""
    known = [field.name for field in fields(options_type)]
    given = {name.lower(): value for name, value in node.items()}
    for name in given.keys() - set(known):
        raise ConfigError(
            f"{key}.{name} is not an option of {owner}.{suggest(name, known)} "
            f"It has {', '.join(known) or 'none'}."
        )
    for name, kind in get_type_hints(options_type).items():
        if name in given and get_origin(kind) is Literal and given[name] not in get_args(kind):
            choices = [str(choice) for choice in get_args(kind)]
            raise ConfigError(
                f"{key}.{name} is {given[name]!r}, but must be one of {', '.join(choices)}."
                + suggest(str(given[name]), choices)
            )
    try:
        return msgspec.convert({**(inherited or {}), **given}, options_type)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{key} does not suit {owner}: {error}.") from error
