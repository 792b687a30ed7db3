"""A table's labels: what a cell says, and the questions that a column of them stands for."""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from conf.errors import InputError
from conf.schema import DataSettings
from modeling.kinds.decision.request import MAX_OPTIONS, MAX_QUESTIONS, Question
from train.data.records import Record

NO_SEPARATOR = "none"
USUAL_SEPARATORS = ",;|"
MARKS = dict.fromkeys(("1", "1.0", "true", "yes", "x"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)
FEW_ROWS = 4  # so many may well each have a label of their own
# How JSON and pandas write a list of texts into a cell.
_ITEM = r"""\s*(?:"[^"\\]*"|'[^'\\]*')\s*"""
LIST_AS_TEXT = re.compile(rf"\[(?:{_ITEM}(?:,{_ITEM})*)?\]")


def cell_text(value: object) -> str:
    if value is None:
        return ""
    return json.dumps(value) if isinstance(value, bool) else str(value).strip()


def labels_in(record: Record, value: object, separator: str | None) -> list[str]:
    """Returns a cell's labels. Only a list, or a cell that a separator applies to, may have none."""
    if isinstance(value, str) and separator != NO_SEPARATOR:
        if LIST_AS_TEXT.fullmatch(value.strip()):
            value = ast.literal_eval(re.sub(r"\s", " ", value.strip()))
        elif separator:
            value = value.split(separator)
    items = value if isinstance(value, list) else [value]
    if any(isinstance(item, dict | list) for item in items):
        raise record.error("its label must be a text, or a list of texts")
    labels = [label for label in map(cell_text, items) if label]
    if len({label.casefold() for label in labels}) < len(labels):
        raise record.error(f"it has a label twice in {labels}: list the names of the labels that apply, once each")
    if not labels and not isinstance(value, list) and separator in (None, NO_SEPARATOR):
        raise record.error("its label is empty: fill it in or delete the row")
    return labels


def marked(record: Record, columns: Sequence[str]) -> list[str]:
    """Returns those of the columns whose cell says yes."""
    if stray := [column for column in columns if not is_mark(record.fields.get(column))]:
        raise record.error(f"its cell in '{stray[0]}' must be 0 or 1, as in the other rows")
    return [column for column in columns if MARKS[cell_text(record.fields.get(column)).casefold()]]


def is_mark(value: object) -> bool:
    return cell_text(value).casefold() in MARKS


def _asks_about(label: str) -> str:
    return f'Does the label "{label}" apply?'


def is_multi_label(questions: Mapping[str, Question]) -> bool:
    """Returns whether these are the yes/no questions of a table with several labels in a row."""
    return all(q.type == "noul" and str(q.instructions).endswith(_asks_about(name)) for name, q in questions.items())


def questions_of(
    file: str, column: str, rows: Iterable[list[str]], settings: DataSettings, is_named: bool
) -> dict[str, Question]:
    """Returns one choice among the labels. If a row has several or none, it returns a yes/no question for each.

    A column that `is_named` has a label's name, and was not just the only one left.
    """
    spellings, is_multiple, count = Counter[str](), False, 0
    for count, labels in enumerate(rows, 1):  # noqa: B007
        spellings.update(labels)
        is_multiple |= len(labels) != 1
        if len(spellings) > 4 * MAX_OPTIONS:
            break
    # Labels that differ only in case are one label, in its commonest spelling.
    options = {label.casefold(): label for label, _ in reversed(spellings.most_common())}
    if not settings.label_separator:
        _check_not_joined(file, column, options)
    if not is_named and len(options) == spellings.total() > FEW_ROWS:
        raise InputError(f"{file}: there is no label, since '{column}' differs in every row: set data.label_column.")
    most = MAX_QUESTIONS if is_multiple else MAX_OPTIONS
    if not 2 <= len(options) <= most:
        problem = "only one label" if len(options) < 2 else f"more than {most} labels"
        raise InputError(f"{file} has {problem} in '{column}': check data.label_column.")
    if spellings.total() == count * len(options):
        raise InputError(f"{file} has the same labels in every row of '{column}': list the names of those that apply.")
    names = [options[key] for key in sorted(options)]
    if not is_multiple:
        return {column: Question("choice", settings.question or column.replace("_", " "), dict.fromkeys(names))}
    return yes_or_no_questions(names, settings)


def yes_or_no_questions(labels: Iterable[str], settings: DataSettings) -> dict[str, Question]:
    sides = dict.fromkeys(("true", "false"))
    return {name: Question("noul", f"{settings.question or ''} {_asks_about(name)}".strip(), sides) for name in labels}


def _check_not_joined(file: str, column: str, options: Mapping[str, str]) -> None:
    """Refuses labels that are other labels joined, or the same parts in another order."""
    for separator in USUAL_SEPARATORS:
        seen = set()
        for key, label in options.items():
            parts = frozenset(part.strip() for part in key.split(separator))
            if len(parts) > 1 and (parts in seen or parts <= options.keys()):
                raise InputError(
                    f"{file} has '{label}' in '{column}', which looks like several labels: set "
                    f"data.label_separator='{separator}' if it is, and data.label_separator={NO_SEPARATOR} if not."
                )
            seen.add(parts)
