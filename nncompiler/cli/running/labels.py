"""Read the names of a model's classes: one a line, or from the lists and maps that models are published with."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path

from ..common import CommandError, warn

_FIELDS = ("id2label", "label2id", "label_names", "class_names", "labels", "classes", "names")  # Of a configuration.
_OPENS_A_TABLE = re.compile(r"""\s*[\[{][\s\[{]*(["'].+["']|\d+\s*:)""")  # Unlike a name such as [PAD].
_NUMBERED = re.compile(r"(\d{1,9})[\s:,;=]+\S")


def read_labels(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        if not text.strip():
            raise CommandError("the file is empty")
        is_json = path.suffix.lower() == ".json" and ("[" in text or "{" in text)
        return _names(_parse(text)) if is_json or _OPENS_A_TABLE.match(text) else _lines(text, path)
    except UnicodeError:
        cause = "its encoding is not UTF-8 or UTF-16: save it as UTF-8"
    except (OSError, CommandError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise CommandError(f"cannot read the labels in {str(path)!r}: {cause}")


def _lines(text: str, path: Path) -> list[str]:
    """A stray line shifts every name after it, and after an argmax there is no count of scores to show that."""
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text.rstrip())]
    numbers = {index: int(match[1]) for index, line in enumerate(lines) if (match := _NUMBERED.match(line))}
    misplaced = [index for index, number in numbers.items() if number != index]
    if "" in lines:
        warn(path, f"line {lines.index('') + 1} is blank, and counts as a class")
    elif misplaced and 2 * len(numbers) > len(lines):
        index = misplaced[0]
        warn(path, f"line {index + 1} is numbered {numbers[index]}, but by its place it names class {index}")
    return lines


def _parse(text: str) -> object:
    """JSON, or the same as Python prints it."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError):
            return ast.literal_eval(text.strip())
        raise CommandError(f"it is not valid JSON: {error}") from None


def _names(table: object) -> list[str]:
    match table:
        case [_, *_]:
            return list(map(_name, table))
        case dict() if fields := [table[name] for name in _FIELDS if isinstance(table.get(name), list | dict)]:
            return _names(fields[0])
        case dict() if table and all(type(index) is int for index in table.values()):
            return _in_order({index: name for name, index in table.items()}, len(table))
        case dict() if table and all(re.fullmatch(r"\d{1,9}", str(index)) for index in table):
            return _in_order({int(index): name for index, name in table.items()}, len(table))
    raise CommandError("its JSON is not a list of names, a map between indices and names, or a config with id2label")


def _in_order(names: dict[int, object], count: int) -> list[str]:
    if missing := [index for index in range(count) if index not in names]:
        raise CommandError(f"its JSON has no name for class {missing[0]}: number the classes from 0, without gaps")
    return [_name(names[index]) for index in range(count)]


def _name(entry: object) -> str:
    """A class may have several, as ImageNet's have a WordNet ID and a word."""
    parts = entry if isinstance(entry, list | tuple) else [entry]
    if not all(isinstance(part, str | int | float) for part in parts):
        raise CommandError(f"its JSON has {entry!r:.60} where a name should be")
    return " ".join(map(str, parts))
