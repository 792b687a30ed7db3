"""Loads a decision model and asks it."""

from modeling.folder.source import open_source
from modeling.kinds.lookup import load_model, uncached


def load(folder, engine=None):
    return load_model(open_source(folder), "decision", engine or uncached("fp32"))


def ask(model, *bodies):
    return [reply.answers for reply in model.run([model.encode(body) for body in bodies])]


def numbers(answers):
    return {
        (name, option): value
        for name, answer in answers.items()
        for option, value in answer.get("probabilities", {"": answer.get("noul")}).items()
    }
