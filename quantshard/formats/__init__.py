"""One module for each weight format. A format knows its library, and no engine."""

from quantshard.core.format import known_formats
from quantshard.formats import bnb_4bit, bnb_8bit

known_formats += [
    bnb_4bit.Bnb4Bit(),
    bnb_8bit.Bnb8Bit(),
]
