"""Settings in words: what each key means, and what is wrong with one."""

import difflib
import inspect
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeGuard, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from ..common.errors import UserError

LONGEST_VALUE = 80
COMMENT_COLUMN = 36


def validated[Section: BaseModel](
    section: type[Section], values: Mapping[str, Any], prefix: str = "", known: Iterable[str] = ()
) -> Section:
    """Or a UserError, which names each key under `prefix`, and suggests the `known` keys near an unknown one."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise UserError(_faults(error, prefix, list(known))) from error
    except (TypeError, OverflowError) as error:  # from a converter such as int(), which pydantic lets through
        raise UserError(f"A setting has a value of the wrong kind: {error}.") from error


def _faults(error: ValidationError, prefix: str, known: list[str]) -> str:
    lines = []
    for fault in error.errors():
        key = prefix + ".".join(map(str, fault["loc"]))
        if fault["type"] == "extra_forbidden":
            lines.append(_unknown(_first_leaf(key, fault["input"]), known))
        elif fault["type"] == "missing":
            lines.append(f"The key {key!r} is missing.")
        elif fault["loc"]:
            lines.append(f"{key} cannot be {fault['input']!r:.{LONGEST_VALUE}}: {fault['msg']}.")
        else:
            lines.append(f"{fault['msg']}.")
    return "\n".join(lines)


def _first_leaf(key: str, value: object) -> str:
    """Pydantic names `optimizer`, where the user typed `optimizer.lr`."""
    while isinstance(value, Mapping) and value:
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    return key


def _unknown(key: str, known: list[str]) -> str:
    last_word = key.rpartition(".")[2]
    near = difflib.get_close_matches(key, known, 3, cutoff=0.85)
    near = near or [each for each in known if each.rpartition(".")[2] == last_word][:3]
    near = near or difflib.get_close_matches(key, known, 3)
    hint = f" Did you mean {' or '.join(near)}?" if near else ""
    return f"Unknown key {key!r}.{hint} `viewmill recipes NAME` shows a recipe's keys."


def dotted_keys(section: type[BaseModel], given: object, prefix: str = "") -> Iterator[str]:
    """Every dotted key. `given` has the names in a section whose names the recipe chooses, such as `views`."""
    for name, field in section.model_fields.items():
        inner_given = given.get(name) if isinstance(given, Mapping) else None
        inner = next(filter(_is_section, (field.annotation, *get_args(field.annotation))), None)
        if inner is None:
            yield prefix + name
        elif get_origin(field.annotation) is not dict:
            yield from dotted_keys(inner, inner_given, f"{prefix}{name}.")
        elif isinstance(inner_given, Mapping):
            for entry in inner_given:
                yield from dotted_keys(inner, {}, f"{prefix}{name}.{entry}.")


def _is_section(annotation: object) -> TypeGuard[type[BaseModel]]:
    return get_origin(annotation) is None and inspect.isclass(annotation) and issubclass(annotation, BaseModel)


def annotated_yaml(settings: BaseModel) -> str:
    """A line for each key, with its meaning as a comment."""
    lines = _lines(settings, settings.model_dump(mode="json"), "")
    return "\n".join(f"{line:<{COMMENT_COLUMN}}  # {meaning}" if meaning else line for line, meaning in lines)


def _lines(section: BaseModel | Mapping[str, Any], values: dict[str, Any], indent: str) -> Iterator[tuple[str, str]]:
    fields = type(section).model_fields if isinstance(section, BaseModel) else {}
    meaning_of = {key: " ".join((field.description or "").split()) for key, field in fields.items()}
    for key, member in dict(section).items():
        name = indent + _one_line(key)
        holds_sections = isinstance(member, Mapping) and any(isinstance(each, BaseModel) for each in member.values())
        if isinstance(member, BaseModel) or holds_sections:
            yield f"{name}:", meaning_of.get(key, "")
            yield from _lines(member, values[key], indent + "  ")
        else:
            yield f"{name}: {_one_line(values[key])}", meaning_of.get(key, "")


def _one_line(value: object) -> str:
    in_list = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=math.inf).strip()
    return json.dumps(value) if "\n" in in_list else in_list[1:-1]
