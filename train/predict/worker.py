"""Answers a chunk of rows, in this process or in one of Ray Data's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from conf.body import Body
from conf.errors import InputError
from conf.schema import Settings
from modeling.backends.select import default_backend
from modeling.folder.source import Source
from modeling.kinds.base import Encoded
from modeling.kinds.lookup import kind_named
from train.evaluation.base import evaluator_of
from train.evaluation.labelling import Answers

Question = Body | str  # a row's request, or why it has none
Outcome = Answers | str  # its answers, or why it has none


@dataclass(frozen=True)
class Job:
    source: Source
    open_model: Callable[[], Source]  # gives the same on another node
    kind: str
    settings: Settings


class Worker:
    def __init__(self, job: Job) -> None:
        source, backend = job.source, default_backend()
        self._model = kind_named(job.kind).serve(source, job.settings, backend)
        self._labeller = evaluator_of(job.kind).labeller(source, job.settings)
        self._batch_tokens = job.settings.serve.batch_tokens or 2 * backend.batch_tokens  # nobody waits for one row

    def __call__(self, questions: Sequence[Question]) -> list[Outcome]:
        outcomes, encoded = dict[int, Outcome](), dict[int, Encoded]()
        for index, question in enumerate(questions):
            try:
                if isinstance(question, str):
                    outcomes[index] = question
                else:
                    encoded[index] = self._model.encode(question)
            except InputError as error:
                outcomes[index] = str(error)
        for batch in self._batches(encoded):
            outcomes |= zip(batch, self._answer([encoded[index] for index in batch]), strict=True)
        return [outcomes[index] for index in range(len(questions))]

    def _batches(self, encoded: dict[int, Encoded]) -> Iterator[list[int]]:
        batch, tokens = list[int](), 0
        for index in sorted(encoded, key=lambda index: self._labeller.path(encoded[index])):
            if batch and tokens + encoded[index].tokens > self._batch_tokens:
                yield batch
                batch, tokens = [], 0
            batch.append(index)
            tokens += encoded[index].tokens
        if batch:
            yield batch

    def _answer(self, batch: list[Encoded]) -> list[Outcome]:
        try:
            return [self._labeller.answers(reply) for reply in self._model.run(batch)]
        except (InputError, FloatingPointError) as error:  # find out whose fault it was
            return [self._answer([one])[0] for one in batch] if batch[1:] else [str(error)]
