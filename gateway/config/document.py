"""A settings file once parsed: checks its parts, and says where in the file a mistake is."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from gateway.config.errors import ConfigError, show_key
from gateway.config.files import decode, read_bytes
from gateway.config.schema import SECTIONS, Section, SettingsFile
from gateway.config.tree import line_of
from gateway.config.variables import fill, fill_url
from gateway.config.yaml_tree import read_yaml

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

Place = tuple[str | int, ...]

_MAX_SHOWN = 10
_URL_KEYS = ("url", "list_url", "state")
_SECRET_KEYS = ("password", "admin_token", *_URL_KEYS)
_EXPECTED = {
    "model_type": "expected keys with values",
    "dict_type": "expected keys with values",
    "list_type": "expected a list, with a dash before each entry",
    "frozen_set_type": "expected a list",
    "tuple_type": "expected a text, or a list of texts",
    "missing": "this key is required",
    "string_type": "expected text; put quotes around a value that starts with { or [",
    "int_parsing": "expected a whole number",
    "int_type": "expected a whole number",
    "float_parsing": "expected a number",
    "float_type": "expected a number",
    "bool_parsing": "expected true or false",
    "bool_type": "expected true or false",
}


@dataclass(frozen=True, repr=False)
class Document:
    path: Path | None
    root: dict[str, Any]
    env: Mapping[str, str]

    @classmethod
    def read(cls, path: Path | None, env: Mapping[str, str]) -> Document:
        try:
            root = read_yaml(decode(read_bytes(path))) if path else None
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        if not isinstance(root, dict | None):
            raise ConfigError(
                f"{path}: expected settings, such as 'upstreams:'; give a list of proxies without --config"
            )
        return cls(path, root or {}, env)

    def resolve(self, name: str) -> Path:
        """A path in the file is relative to the file."""
        path = Path(name).expanduser() if name.startswith("~/") else Path(name)
        return (self.path.parent / path if self.path else path).absolute()

    def check[S: Section](
        self, model: type[S], node: dict[str, Any], place: Place = (), as_is: str = ""
    ) -> S:
        """Fills in variables, except under the key `as_is`, and validates."""
        filled = {key: v if key == as_is else self._fill(v, (*place, key)) for key, v in node.items()}
        try:
            return model.model_validate(filled)
        except ValidationError as error:
            mistakes = error.errors(include_url=False)[:_MAX_SHOWN]
            raise ConfigError("\n".join(str(self._explain(m, place)) for m in mistakes)) from None

    def error(self, place: Place, why: str) -> ConfigError:
        if self.path is None:
            return ConfigError(why)
        if not place or place[0] not in self.root:
            return ConfigError(f"{self.path}: {why}")
        keys = "".join(f"[{step}]" if isinstance(step, int) else f".{show_key(step)}" for step in place)
        return ConfigError(f"{self.path}: line {line_of(self.root, place)}: {keys[1:]}: {why}")

    def _fill(self, node: Any, place: Place) -> Any:
        if isinstance(node, dict):
            return {key: self._fill(value, (*place, key)) for key, value in node.items()}
        if isinstance(node, list):
            return [self._fill(value, (*place, index)) for index, value in enumerate(node)]
        try:
            return node and (fill_url if place[-1] in _URL_KEYS else fill)(node, self.env)
        except ValueError as error:
            raise self.error(place, str(error)) from None

    def _explain(self, mistake: ErrorDetails, within: Place) -> ConfigError:
        place = (*within, *(step for step in mistake["loc"] if step != "[key]"))
        if mistake["type"] == "extra_forbidden":
            return self._unknown_key(place)
        reworded = mistake["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
        return self.error(place, _EXPECTED.get(mistake["type"], reworded))

    def _unknown_key(self, place: Place) -> ConfigError:
        parent: Any = self.root
        for step in place[:-1]:
            parent = parent[step]
        key, keys = str(place[-1]), list(parent)
        if parent[key] is None and not set(keys[: keys.index(key)]).isdisjoint(_SECRET_KEYS):
            same_line = line_of(self.root, place) == line_of(
                self.root, (*place[:-1], keys[keys.index(key) - 1])
            )
            if same_line:  # In {password: a,b}, the second half of the password becomes a key.
                return self.error(place[:-1], "inside {...}, put quotes around a value that holds a comma")

        known = list((SECTIONS[place[0]] if len(place) > 1 else SettingsFile).model_fields)
        sections = [str(name) for name, section in SECTIONS.items() if key in section.model_fields]
        if close := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.7):
            return self.error(place, f"unknown key; did you mean '{close[0]}'?")
        if sections:
            return self.error(place, f"unknown key here; it belongs under {' or '.join(sections)}")
        return self.error(place, f"unknown key; the keys here are {', '.join(known)}")
