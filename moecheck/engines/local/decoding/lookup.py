"""Guessing a reply's next tokens from what followed the same words before.

A decode step costs what it takes to read the weights, so checking a few guesses in it is nearly free. Only tokens that
the model itself picks are kept.
"""

from moecheck.engines.protocol import Tokens

# A longer match is likelier to go on: match length -> tokens guessed.
GUESSES = {8: 7, 4: 3, 3: 2, 2: 1}


class Lookup:
    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def guess(self, text: Tokens) -> Tokens:
        """`text` only ever grows."""
        for end in range(self._indexed, len(text)):
            self._after.update({tuple(text[end - size : end]): end for size in GUESSES if size <= end})
        self._indexed = len(text)
        for size, count in GUESSES.items():
            if start := self._after.get(tuple(text[-size:])):
                period = text[start : start + count]
                return (period * count)[:count]
        return []
