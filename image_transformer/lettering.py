"""Users' text in pictures, where a character that the font lacks would be a blank box like any other."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from matplotlib import get_data_path
from matplotlib.ft2font import FT2Font

USUAL_FONT = str(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"))  # Pillow's own lacks accents


@cache
def characters_of(font: str) -> frozenset[str]:
    return frozenset(filter(str.isprintable, map(chr, FT2Font(font).get_charmap())))


def escaped(text: str, fonts: Iterable[str]) -> str:
    """With Python's escapes for control characters, and for those that none of the fonts has."""
    known = [characters_of(font) for font in fonts]
    return "".join(char if any(char in own for own in known) else ascii(char)[1:-1] for char in text)


def font_for(text: str) -> str:
    """The first font on this machine that has all the characters, or else the usual one."""

    def fonts() -> Iterator[str]:
        yield USUAL_FONT
        from matplotlib.font_manager import fontManager  # slow to import

        regular = (font for font in fontManager.ttflist if font.style == "normal" and "Last Resort" not in font.name)
        yield from (font.fname for font in sorted(regular, key=lambda font: (font.weight != 400, font.fname)))

    wanted = set(filter(str.isprintable, text))
    return next((font for font in fonts() if wanted <= characters_of(font)), USUAL_FONT)
