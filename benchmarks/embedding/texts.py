"""Short texts and long ones, cut from any prose."""

import random
import sys
from pathlib import Path
from typing import NamedTuple


class Kind(NamedTuple):
    count: int
    words: range  # in a text
    batches: tuple[int, ...]  # the sizes that the peers try

    def texts(self, words, scale):
        """All different, since blockq would run equal texts only once."""
        draw, count, texts = random.Random(0), max(round(self.count * scale), 2), {}
        for _ in range(10 * count):
            size = draw.choice(self.words)
            start = draw.randrange(max(len(words) - size, 1))
            texts[" ".join(words[start : start + size])] = None
        if len(texts) < count:
            sys.exit(f"{len(words)} words are too few for {count} different texts")
        return list(texts)[:count]


KINDS = {
    "short": Kind(1536, range(5, 14), (8, 32, 96)),
    "long": Kind(128, range(60, 181), (1, 4, 16)),
}


def read_words(path):
    """Without a file, those of the docs, less their code and figures."""
    if path:
        return path.read_text().split()
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    return [word for page in pages for word in page.read_text().split() if word.isalpha()]
