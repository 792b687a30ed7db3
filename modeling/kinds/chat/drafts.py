"""Guesses a reply's next tokens: where its last ones have stood before, what followed them there may follow again."""

from modeling.tree.packing import Path

SHORTEST_MATCH, LONGEST_MATCH = 2, 8  # in tokens


class Lookup:
    """Holds a path as a text with one character for each token, which Python searches quickly."""

    def __init__(self) -> None:
        self._text = ""

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Path) -> None:
        self._text += "".join(map(chr, tokens))

    def guess(self, most: int) -> Path:
        """Returns what followed the longest match, and of those the latest. A longer match is trusted further."""
        text, start, matched = self._text, len(self._text), 0
        for size in range(SHORTEST_MATCH, min(LONGEST_MATCH, len(text) - 1) + 1):
            if (found := text.rfind(text[-size:], 0, min(start, len(text) - 1))) < 0:
                break
            start, matched = found + size, size
        count = max(0, min(most, matched - 1))
        return tuple(map(ord, (text[start : start + count] * count)[:count]))  # a short loop goes round again
