"""Reads Hjson, as DeepSpeed does, and keeps the line of every key."""

import bisect
import dataclasses
import re
from typing import Any

import hjson
from hjson import decoder

from zerojax.config.bindings import MAX_DEPTH, MAX_SETTINGS, MAX_WORD, too_deep, too_many
from zerojax.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Node:
    """A key's value, which for a section is a dict of nodes, and its line."""

    value: Any
    line: int


def parse(text: str, source: str) -> dict[str, Node]:
    newlines = [match.start() for match in re.finditer("\n", text)]
    depth = position = count = 0

    def line(index: int) -> int:
        return bisect.bisect_left(newlines, index) + 1

    def nested(scan: Any, wrap: bool) -> Any:
        def scan_value(string: str, index: int) -> tuple[Any, int]:
            nonlocal depth, position
            depth, position = depth + 1, index
            if depth > MAX_DEPTH:
                raise too_deep(f"{source}:{line(index)}")
            value, end = scan(string, index)
            depth -= 1
            return Node(value, line(index)) if wrap else value, end

        return scan_value

    def section(pairs: list[tuple[str, Node]]) -> dict[str, Node]:
        nonlocal count
        if (count := count + len(pairs)) > MAX_SETTINGS:
            raise too_many(source)
        nodes: dict[str, Node] = {}
        for key, node in pairs:
            if len(key) > MAX_WORD:
                raise ConfigError(f"{source}:{node.line}: a key has over {MAX_WORD} characters.")
            if (first := nodes.setdefault(key, node)) is not node:
                raise ConfigError(
                    f"{source}:{node.line}: {key} is already set on line {first.line}. "
                    "Keep one of the two."
                )
        return nodes

    reader: Any = hjson.HjsonDecoder(object_pairs_hook=section)
    reader.parse_object = lambda state, encoding, strict, scan, *rest: decoder.JSONObject(
        state, encoding, strict, nested(scan, True), *rest
    )
    reader.parse_array = lambda state, scan: decoder.JSONArray(state, nested(scan, False))
    reader.scan_once, reader.scan_object_once = decoder.make_scanner(reader)
    try:
        root = reader.decode(text)
    except hjson.HjsonDecodeError as error:
        near = text.splitlines()[error.lineno - 1 : error.lineno] or ["the end of the file"]
        raise ConfigError(
            f"{source}:{error.lineno}: this is not JSON, near {near[0].strip()[:80]!r}: "
            f"{error.msg}. Check the brackets, quotes and commas above."
        ) from None
    except ConfigError:
        raise
    except (IndexError, OverflowError, ValueError):
        reason = "a number is too large, or a comment or string is never closed"
        raise ConfigError(f"{source}:{line(position)}: {reason}.") from None
    if not isinstance(root, dict) or not root:
        raise ConfigError(
            f"{source}:1: expected a JSON object with DeepSpeed's keys. "
            "A gin file needs the suffix .gin."
        )
    return root
