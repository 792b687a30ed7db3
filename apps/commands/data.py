"""`seatrial data`: what a recipe would train on, before any training."""

import tempfile
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from apps.result import Result, table
from conf.schema import Settings
from modeling.folder.source import open_source
from train.data import chats, decisions
from train.data.files import fetched
from train.data.records import read_records
from train.data.staging import Rows, stage
from train.recipes.base import Span, recipe_named

SHOWN_ROWS, SHOWN_LABELS = 3, 50
LOSS = "⟦⟧"  # stand around what the loss is taken on


def recipe_for(name: str, settings: Settings) -> str:
    """Returns the recipe whose fields the first row has."""
    with fetched(name, settings.data.encoding) as file:
        columns = *chats.COLUMNS, *decisions.TEXT_COLUMNS, *decisions.LABEL_COLUMNS
        fields = next((set(record.fields) for record in read_records(file, columns)), set())
    if fields & set(chats.REJECTED):
        return "dpo"
    has_reply = fields & {*chats.PROMPTS, "input"} and fields & set(chats.COMPLETIONS)
    is_chat = has_reply or fields & set(chats.CONVERSATIONS) or fields == {"text"}
    return "sft" if is_chat and not (settings.data.label_column or "questions" in fields) else "decision"


def show(name: str, settings: Settings) -> Result:
    recipe = recipe_named(settings.recipe)
    spec = recipe.data_spec(recipe.locate_files(settings), open_source(settings.model.base, settings.model.revision))
    unread, labels, terms = Counter[str](), Counter[str](), 0
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "rows"
        staged = stage(name, spec.read, spec.measure, path, encoding=settings.data.encoding, unread=unread)
        rows = Rows(path)  # type: ignore[var-annotated]
        for row in (row for batch in rows.batches(64) for row in batch):
            labels.update(spec.labels(row))
            terms += sum(span.loss for text in spec.show(row) for span in text)
        examples = [spec.show(row) for row in rows.read(range(min(SHOWN_ROWS, len(rows))))]
        tokens = rows.column("tokens")
    counts = {
        "rows": staged.rows,
        "rows_too_long": staged.too_long,
        "tokens": int(tokens.sum()),
        "longest_row": int(tokens.max()),
        "loss_terms": terms,
    }
    shown = [f"Row {number}:\n" + "\n\n".join(map(_marked, texts)) + "\n" for number, texts in enumerate(examples, 1)]
    return Result(
        {
            "recipe": settings.recipe,
            **counts,
            "labels": dict(labels.most_common()),
            "unused_fields": dict(unread),
            "examples": [[[asdict(span) for span in text] for text in texts] for texts in examples],
        },
        [
            f"This is what `{settings.recipe}` reads. The loss is on what stands in {LOSS}.\n",
            *shown,
            table([key.replace("_", " ") for key in counts], [list(counts.values())]),
            *([table(["label", "rows"], labels.most_common(SHOWN_LABELS))] if labels else []),
        ],
    )


def _marked(text: list[Span]) -> str:
    return "".join(span.text.join(LOSS) if span.loss else span.text for span in text)
