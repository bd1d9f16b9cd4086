"""Made-up data for the scripts in `original/` and `ported/`, as Paddle's readers give it."""

import numpy as np

GLYPHS = "75557 26227 71747 71717 55711 74717 74757 71111 75757 75717"
WORDS, GOOD, BAD = 12, 1, 2


def houses():
    rng = np.random.RandomState(0)
    for features in rng.normal(size=(200, 13)):
        yield features, [features @ np.linspace(-1, 1, 13) + 3]


def digits():
    """Flat pictures of 8 by 8, each a glyph of 5 by 3 at some place, with noise."""
    rng = np.random.RandomState(0)
    for label in rng.randint(10, size=320):
        picture, (top, left) = rng.normal(0, 0.1, (8, 8)), rng.randint(1, 3, 2)
        rows = [[int(row) >> bit & 1 for bit in (2, 1, 0)] for row in GLYPHS.split()[label]]
        picture[top : top + 5, left : left + 3] += rows
        yield picture.ravel(), int(label)


def ngrams():
    """Three words of an arithmetic progression, and the fourth."""
    for start, step in np.random.RandomState(0).randint(1, 4, (256, 2)) * [3, 1]:
        yield tuple(int(start + step * place) % WORDS for place in range(4))


def reviews():
    """Lists of 3 to 8 words. Of the two that judge, the later gives the label."""
    rng = np.random.RandomState(0)
    for _ in range(256):
        words = rng.randint(3, WORDS, rng.randint(3, 9))
        good, bad = rng.choice(len(words), 2, replace=False)
        words[good], words[bad] = GOOD, BAD
        yield words.tolist(), int(good > bad)
