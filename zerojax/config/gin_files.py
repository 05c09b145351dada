"""Reads gin's syntax with gin's own parser, and nothing else of gin.

gin's registry is global and its `import` runs code. Neither is touched here: statements become
`Binding`s, which `build` resolves against a fixed set of names.
"""

import collections
import contextlib
import dataclasses
import io
import tokenize
from collections.abc import Iterator
from typing import Any

from gin import config_parser

from zerojax.config.bindings import (
    MAX_SETTINGS,
    MAX_WORD,
    Binding,
    Macro,
    Reference,
    scoped,
    too_deep,
    too_many,
)
from zerojax.errors import ConfigError

_MAX_STRINGS, _MAX_TOKENS = 100, 5000
_LITERALS = (
    "Values are Python literals: True, False, None, numbers, lists, and strings in quotes; "
    "or @Name() or %macro."
)


@dataclasses.dataclass(frozen=True)
class Include:
    path: str
    where: str


def _short(selector: str) -> str:
    return selector.removeprefix("zerojax.")


class _Delegate(config_parser.ParserDelegate):
    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Any:
        scope, _, target = scoped_configurable_name.rpartition("/")
        return Reference(_short(target), scope, evaluate)

    def macro(self, macro_name: str) -> Any:
        return Macro(macro_name)


def _check_tokens(text: str, source: str) -> None:
    """Refuses what gin's parser would misread, or take quadratic time over."""
    on_line: collections.Counter[int] = collections.Counter()
    strings, word, last = 0, 0, None
    # gin reports what cannot be tokenized.
    with contextlib.suppress(SyntaxError, tokenize.TokenError, UnicodeError):
        for token in tokenize.generate_tokens(io.StringIO(text).readline):
            if token.type in (tokenize.NL, tokenize.COMMENT):
                continue
            line = token.start[0]
            on_line[line] += 1
            strings = strings + 1 if token.type == tokenize.STRING else 0
            is_word = token.type in (tokenize.NAME, tokenize.NUMBER) or token.string in ("/", ".")
            word = (
                word * bool(last and last.end == token.start) + len(token.string) if is_word else 0
            )
            if strings > _MAX_STRINGS:
                problem = f"over {_MAX_STRINGS} strings follow each other. Is a comma missing?"
            elif on_line[line] > _MAX_TOKENS:
                problem = f"the line has over {_MAX_TOKENS} words and signs. Break it up."
            elif word > MAX_WORD:
                problem = f"a name or number has over {MAX_WORD} characters. Shorten it."
            elif last and last.string == "-" and token.string in ("%", "@"):
                problem = "only a number can have a minus sign. Put it where the value is defined."
            else:
                last = token
                continue
            raise ConfigError(f"{source}:{line}: {problem}")


def _statements(text: str, source: str) -> list[Any]:
    parser = None
    try:
        parser = config_parser.ConfigParser(text + "\n", _Delegate())
        return list(parser)
    except (SyntaxError, tokenize.TokenError, TypeError, ValueError, RecursionError) as error:
        token = parser.current_token if parser else None
        lines = text.splitlines() or [""]
        number = getattr(error, "lineno", None) or (token.start[0] if token else 1)
        where = f"{source}:{min(number, len(lines))}"
        reason = str(error.args[0]).partition("\n")[0].rstrip(".")
        if isinstance(error, RecursionError) or "too many nested" in reason:
            raise too_deep(where) from None
        if "Failed to parse token" in str(error) or reason.startswith("Unable to parse value"):
            reason = _LITERALS[:-1]
        line = lines[min(number, len(lines)) - 1].strip()
        raise ConfigError(f"{where}: cannot read {line[:80]!r}. {reason}.") from None


def parse(text: str, source: str) -> Iterator[Binding | Include]:
    """The statements of a gin file, in order."""
    first: dict[str, int] = {}
    _check_tokens(text, source)
    statements = _statements(text, source)
    if len(statements) > MAX_SETTINGS:
        raise too_many(source)
    for statement in statements:
        line = statement.location.line_num
        where = f"{source}:{line}"
        if isinstance(statement, config_parser.IncludeStatement):
            yield Include(statement.filename, where)
        elif isinstance(statement, config_parser.ImportStatement):
            if statement.module.partition(".")[0] != "zerojax":
                raise ConfigError(
                    f"{where}: import {statement.module}: a config never imports code. Import it "
                    "yourself, and pass load_config(..., configurables=[...])."
                )
        elif isinstance(statement, config_parser.BindingStatement):
            scope, selector, name, value, _ = statement
            if name:
                binding = Binding(_short(selector), name, value, "", scope)
            else:
                binding = Binding("", scoped(scope, selector), value, "")
            where = f"{where}: {binding.key}"
            if (earlier := first.setdefault(binding.key, line)) != line:
                raise ConfigError(f"{where} is already set on line {earlier}. Keep one of the two.")
            yield dataclasses.replace(binding, where=where)


def parse_param(text: str) -> list[Binding | Include]:
    """One `--gin_param`. A shell strips quotes, so a value that is a bare word is a string."""
    source = "--gin_param"
    try:
        statements = list(parse(text.strip(), source))
    except ConfigError:
        key, _, value = (part.strip() for part in text.partition("="))
        if not value or value[0] in "[({@%\"'":
            raise
        statements = list(parse(f"{key} = {value!r}", source))
    return [dataclasses.replace(s, where=s.where.replace(":1:", "", 1)) for s in statements]
