"""The joint head's prompts on an encoder, whose tokens also see those after them and so share no prefix.

The state is a passage of its own, which is computed once for all questions. Each option is one too, with its question.
"""

from transformers import TokenizersBackend

from modeling.families.encoders import OFFSET
from modeling.kinds.decision.joint import SHORT_TEXT, JointEncoder, JointPrompt, option_texts, probe_name
from modeling.kinds.decision.request import Question, as_text
from modeling.kinds.decision.spans import Branch
from modeling.tree.packing import Path


class PassageEncoder(JointEncoder):
    def __init__(self, tokenizer: TokenizersBackend, max_positions: int) -> None:
        super().__init__(tokenizer, max_positions - OFFSET)

    def _tokenize(self, text: str) -> Path:
        return tuple(self._tokenizer.encode(text, split_special_tokens=True))

    def _passage(self, text: str) -> Branch:
        path = (self._remembered if len(text) < SHORT_TEXT else self._tokenize)(text or ".")
        return Branch(path, 0, len(path))

    def _state(self, text: str) -> Branch:
        return self._passage(text)

    def _prompt(self, state: Branch, question: Question) -> JointPrompt:
        options = (self._passage(f"{as_text(question.instructions)}: {text}") for text in option_texts(question))
        return JointPrompt(state, state, tuple(options), probe_name(question))
