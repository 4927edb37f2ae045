"""Reading the `Options` of a head, a debiasing method or a detector from the config."""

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
    """Return an instance of the dataclass `options_type`.

    Args:
        options_type: the `Options` of a head, a debiasing method or a detector.
        node: the values that the user gave, by names in any case.
        key: the dotted key of `node`, for messages.
        owner: the name of that head, method or detector, for messages.
        inherited: values that `node` overrides.

    Raises:
        ConfigError: if an option is unknown, or its value has the wrong type.
    """
    known = [field.name for field in fields(options_type)]
    given = {name.lower(): value for name, value in node.items()}
    for name in given.keys() - set(known):
        raise ConfigError(
            f"{key}.{name} is not an option of {owner}.{suggest(name, known)} "
            f"It has {', '.join(known) or 'none'}."
        )
    for name, hint in get_type_hints(options_type).items():
        if name in given and get_origin(hint) is Literal and given[name] not in get_args(hint):
            choices = [str(choice) for choice in get_args(hint)]
            raise ConfigError(
                f"{key}.{name} is {given[name]!r}, but must be one of {', '.join(choices)}."
                + suggest(str(given[name]), choices)
            )
    try:
        return msgspec.convert({**(inherited or {}), **given}, options_type)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{key} does not suit {owner}: {error}.") from error
