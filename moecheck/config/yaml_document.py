"""A recipe's YAML, read within limits and with nothing changed or dropped in silence."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from moecheck.config.files import read_lines
from moecheck.errors import UsageError

MAX_CHARACTERS = 1_000_000
MAX_VALUES = 50_000  # with aliases written out
CHARACTERS_A_VALUE = 100  # or one long text could be repeated by that many aliases
DEEPEST = 32
EXPECTATIONS = ("contains", "regex")  # `contains: #### 4` is a comment, and would check nothing
TEXT, NULL, MERGE = (f"tag:yaml.org,2002:{name}" for name in ("str", "null", "merge"))
IMPLIED = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float", "timestamp", "value")}


class YamlDocument:
    """Values stay text, for the reader to convert by their key's type: YAML itself takes `contains: 010` for 8.

    Only under the `free_form` keys, where any type may stand, does YAML decide.
    """

    def __init__(self, path: Path, free_form: Collection[str]) -> None:
        text = _read_bounded(path)
        try:
            loader = _Loader(text, free_form)
            self._root = loader.get_single_node()
            self.value: Any = loader.construct_document(self._root) if self._root else None
        except _Refused as error:
            raise UsageError(f"{path}, line {error.args[0].line + 1}: {error.args[1]}") from error
        except yaml.MarkedYAMLError as error:
            raise UsageError(f"{path}, {_explain(error)}") from error
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise UsageError(f"{path}, line {line}, holds a control character. Save it as UTF-8 text.") from error
        except (ValueError, KeyError, AttributeError) as error:  # what PyYAML raises on 2025-13-45 or `!!bool maybe`
            raise UsageError(f"{path} is not valid YAML: a value does not fit its type ({error}). Quote it.") from error

    def line_of(self, place: Sequence[str | int]) -> int:
        """Of the value at these keys and indices, or of the nearest thing around it."""
        node, line = self._root, 0
        for part in place:
            if isinstance(node, MappingNode):
                key, node = next((pair for pair in reversed(node.value) if pair[0].value == part), (None, None))
                line = key.start_mark.line if key else line
            elif isinstance(node, SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                line = node.start_mark.line
        return line + 1


class _Refused(Exception):
    pass


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, free_form: Collection[str]) -> None:
        super().__init__(text)
        self._free_form = free_form
        self._keys: list[Any] = []  # from the root to the node at hand
        self._values = 0
        self._extents: dict[Node, tuple[int, int]] = {}  # values and depth of each finished node

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        mark, before = self.peek_event().start_mark, self._values
        is_alias = self.check_event(yaml.AliasEvent)
        self._require_within_limits(mark, depth=1)
        self._keys.append(index.value if isinstance(index, ScalarNode) else None)
        node = super().compose_node(parent, index)
        assert node is not None
        if not is_alias:
            self._finish(node, before, is_key=isinstance(parent, MappingNode) and index is None)
        elif node in self._extents:
            self._values += self._extents[node][0]
        else:
            raise _Refused(mark, "this alias stands inside its own anchor, so it would never end. Remove it.")
        self._keys.pop()
        self._require_within_limits(mark, self._extents[node][1])
        return node

    def _finish(self, node: Node, before: int, is_key: bool) -> None:
        children = node.value if isinstance(node, SequenceNode) else []
        if isinstance(node, MappingNode):
            _require_unique_keys(node)
            children = [child for pair in node.value for child in pair]
        elif isinstance(node, ScalarNode):
            self._values += len(node.value) // CHARACTERS_A_VALUE
            if self._keys[-1] in EXPECTATIONS and node.tag == NULL and not node.value:
                raise _Refused(node.start_mark, f"'{self._keys[-1]}' has no value. Quote one that starts with #.")
            is_free = any(key in self._free_form for key in self._keys)
            if node.tag in IMPLIED and not is_free or is_key and node.tag == NULL:
                node.tag = TEXT
        self._values += 1
        self._extents[node] = self._values - before, 1 + max((self._extents[c][1] for c in children), default=0)

    def _require_within_limits(self, mark: Any, depth: int) -> None:
        if len(self._keys) + depth > DEEPEST:
            raise _Refused(mark, f"this is nested deeper than the limit of {DEEPEST} levels. Flatten it.")
        if self._values > MAX_VALUES:
            problem = f"the recipe passes the limit of {MAX_VALUES:,} values, with its aliases written out."
            raise _Refused(mark, f"{problem} Move prompts to golden.prompt_file.")


def _read_bounded(path: Path) -> str:
    lines, size = [], 0
    for line in read_lines(path, MAX_CHARACTERS):
        lines.append(line)
        size += len(line)
        if size > MAX_CHARACTERS:
            raise UsageError(
                f"{path} is past the limit of {MAX_CHARACTERS:,} characters. Move prompts to golden.prompt_file."
            )
    return "".join(lines)


def _require_unique_keys(mapping: MappingNode) -> None:
    seen: dict[str, Node] = {}
    for key, _ in mapping.value:
        if isinstance(key, ScalarNode) and key.tag != MERGE and (first := seen.setdefault(key.value, key)) is not key:
            problem = f"the key '{key.value}' is already on line {first.start_mark.line + 1}; keep one, or join them"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)


def _explain(error: yaml.MarkedYAMLError) -> str:
    """Without the line's text, which may hold a secret."""
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    started = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
    return f"line {line}, is not valid YAML: {error.problem}{started}.{hint}"
