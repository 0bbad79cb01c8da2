"""The JSON Schema of recipes."""

import json
from functools import cache
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from moecheck.config.recipe import Recipe


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def recipe_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema(schema_generator=_Untitled)
    tasks = schema["properties"]["tasks"]
    tasks["additionalProperties"] = {"anyOf": [tasks["additionalProperties"], {"type": "null"}]}  # a bare `gsm8k:`
    return {"$schema": _Untitled.schema_dialect, **schema, "title": "moecheck recipe"}


def schema_text() -> str:
    return json.dumps(recipe_schema(), indent=1) + "\n"


def free_form_keys() -> set[str]:
    """The keys under which a value of any type may stand, such as `chat_template_args`."""
    sections = [recipe_schema(), *recipe_schema()["$defs"].values()]
    keys = (item for section in sections for item in section.get("properties", {}).items())
    return {key for key, schema in keys if '"additionalProperties": true' in json.dumps(schema)}


def keys_at(place: tuple[str | int, ...]) -> list[str]:
    """The keys that a recipe may have in the section that these keys and indices lead to."""
    schemas = [recipe_schema()]
    for part in place:
        nested = (s.get("properties", {}).get(part) or s.get("items") or s.get("additionalProperties") for s in schemas)
        schemas = [_followed(one) for s in nested if isinstance(s, dict) for one in s.get("anyOf", [s])]
    return [key for schema in schemas for key in schema.get("properties", {})]


def _followed(schema: dict[str, Any]) -> dict[str, Any]:
    return recipe_schema()["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
