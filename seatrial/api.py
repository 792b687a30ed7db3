"""The commands, as functions. Each runs the very code that the command line does."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from seatrial.errors import CheckError
from seatrial.frames import Data, as_file
from seatrial.process import Json, Location, Settings, call, operand, overrides


@dataclass(frozen=True)
class Submission:
    id: str
    name: str
    precision: str
    status: str
    details: Json = field(repr=False)  # all that `seatrial submit --json` prints


@dataclass(frozen=True)
class Run:
    run: str  # its folder
    model: str  # the model's folder
    metrics: dict[str, float]  # on the test rows, or else the validation rows
    submissions: list[Submission]
    details: Json = field(repr=False)


def train(
    data: Data | None = None,
    *,
    recipe: Location = "decision",
    validation: Data | None = None,
    test: Data | None = None,
    settings: Settings | None = None,
) -> Run:
    """Trains on `data`, or on the recipe's sample. The same call resumes."""
    with _files(train=data, validation=validation, test=test) as files:
        return _run(call(["train", operand(recipe), *overrides(settings), *files])[0])


def run(
    data: Data | None = None,
    *,
    recipe: Location = "decision",
    validation: Data | None = None,
    test: Data | None = None,
    name: str | None = None,
    settings: Settings | None = None,
) -> Run:
    """Trains, quantises, deploys and stress-checks. Raises CheckError unless every submission is deployed."""
    with _files(train=data, validation=validation, test=test) as files:
        return _run(call(["run", operand(recipe), *overrides(settings), *_given(name=name), *files])[0])


def submit(
    model: Location | Run, *, name: str | None = None, precision: str | None = None, settings: Settings | None = None
) -> Submission:
    """Puts a model through the pipeline. Raises CheckError if a gate keeps it out."""
    arguments = [*overrides(settings), *_given(name=name, precision=precision)]
    return _deployed(call(["submit", model_name(model), *arguments])[0])


def evaluate(model: Location | Run | Submission, data: Data | None = None, *, settings: Settings | None = None) -> Json:
    """Returns the model's figures on labelled rows. An image model needs none."""
    with _files(test=data) as files:
        return call(["eval", model_name(model), *overrides(settings), *files])[0]


def predict(model: Location | Run | Submission, data: Data, out: Location, *, settings: Settings | None = None) -> Json:
    """Writes the rows to the file `out`, with the model's answers beside them."""
    with as_file(data) as file:
        report, status = call(["predict", model_name(model), operand(file), operand(out), *overrides(settings)])
    if status:
        raise CheckError(f"No row could be answered. {report['errors'][0]}")
    return report


def model_name(model: Location | Run | Submission) -> str:
    return model.id if isinstance(model, Submission) else operand(model.model if isinstance(model, Run) else model)


def _given(**values: str | None) -> list[str]:
    return overrides({key: value for key, value in values.items() if value is not None})


@contextlib.contextmanager
def _files(**splits: Data | None) -> Iterator[list[str]]:
    with contextlib.ExitStack() as stack:
        yield [f"data.{split}={stack.enter_context(as_file(x))}" for split, x in splits.items() if x is not None]


def _deployed(details: Json) -> Submission:
    if details["status"] != "deployed":
        raise CheckError(f"{details['id']} is {details['status']}. {details['reason']}")
    return Submission(details["id"], details["name"], details["precision"], details["status"], details)


def _run(details: Json) -> Run:
    metrics = {name: value for name, value in details["metrics"].items() if isinstance(value, int | float)}
    return Run(details["run"], details["model"], metrics, list(map(_deployed, details.get("submissions", []))), details)
