"""Applies to an answer's text the stop sequences that could not be sent."""

from bisect import bisect_right
from collections.abc import Iterable

LONGEST_STOP = 1000  # this bounds both the text held back and the work for each character


class Stops:
    def __init__(self, sequences: Iterable[str]) -> None:
        # These are sorted, and none is the start of another, so that a search need only look at two neighbours.
        self._sequences: list[str] = []
        for sequence in sorted(sequences):
            if not self._sequences or not sequence.startswith(self._sequences[-1]):
                self._sequences.append(sequence)
        self._initials = {sequence[0] for sequence in self._sequences}
        self._longest = max(map(len, self._sequences))
        self.held = ""  # it may be the start of a sequence
        self.found = ""

    def feed(self, text: str, *, is_last: bool = False) -> str:
        """The text that is sure to come before any sequence."""
        text, self.held = self.held + text, ""
        for start, character in enumerate(text):
            if character in self._initials:
                rest = text[start : start + self._longest]
                after = bisect_right(self._sequences, rest)
                if after and rest.startswith(self._sequences[after - 1]):
                    self.found = self._sequences[after - 1]
                    return text[:start]
                if not is_last and after < len(self._sequences) and self._sequences[after].startswith(rest):
                    self.held = rest
                    return text[:start]
        return text
