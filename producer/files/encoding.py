"""Which encoding a file is in. A wrong guess would change prompts silently, so doubt stops it."""

import codecs
import io
import logging
import re
from dataclasses import dataclass, field
from typing import IO

from blockq.errors import SetupError

log = logging.getLogger(__name__)

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, with which it starts
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_CODE_PAGES = ["cp932", "cp949", "cp950", "gb18030", *(f"cp125{n}" for n in "013456")]
_SAMPLE_BYTES = 1 << 16
_LINE_BYTES = 1 << 20
_DAMAGED_SHARE = 0.02  # of lines: up to this, the file is UTF-8 with a few bad rows

UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")
# What Western text hardly ever has, and other code pages show when read as Western: a gap in the
# code page, a run of accented letters, a letter of Icelandic, or a sign inside a word.
_NOT_WESTERN = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d\xd0\xdd\xde\xf0\xfd-\xff]|[\xc0-\xff]{4}|[\x80-\x9f\xa1-\xff]{5}"
    rb"|[A-Za-z\xc0-\xff][\x83\x86-\x89\xa1-\xa9\xaf\xb1\xb3\xb9\xbc-\xbf][a-z\xc0-\xff]"
    rb"|[a-z][\xc0-\xd6\xd8-\xde]|\xec[a-z]|\xc8[a-z]|\xf8[\xe1\xed]|[A-Za-z][\x82\x84\x94][a-z\xe1]"
)
# Japanese is known by its kana and Korean by its syllables, from less text than statistics need.
_SCRIPTS = (
    ("cp932", "cp932", re.compile("[\u3041-\u30ff]"), 0.2),
    ("cp949", "euc_kr", re.compile("[\uac00-\ud7a3]"), 0.95),
)


def choose_encoding(file: IO[bytes], name: str, given: str | None) -> str:
    file.seek(0)
    start = file.read(4096)
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if given:
        try:
            return io.TextIOWrapper(io.BytesIO(), given).encoding
        except LookupError:
            raise SetupError(f"--encoding {given!r} is unknown; try cp1252 or utf-8") from None
    if unmarked := _utf16_without_mark(start):
        return unmarked
    file.seek(0)
    census = _Census.take(file)
    if census.bad_lines <= 10 * census.good_lines:  # other encodings seldom pass for UTF-8
        return "utf-8"
    guess, certain = _guess(bytes(census.sample))
    where = f"{name} is not UTF-8 (line {census.first_bad_line})"
    if certain:
        log.warning("%s; reading it as %s. If that is wrong, give --encoding", where, guess)
        return guess
    if census.bad_lines <= max(1, _DAMAGED_SHARE * census.lines) and census.lines > 1:
        return "utf-8"
    raise SetupError(
        f"{where}, and its encoding is unclear: save it as UTF-8, or give --encoding "
        f"(perhaps {guess})"
    )


def _utf16_without_mark(start: bytes) -> str | None:
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) < max(2, len(start) // 16) or min(even, odd) * 4 > max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"


@dataclass
class _Census:
    lines: int = 0
    good_lines: int = 0  # valid UTF-8 that is more than ASCII
    bad_lines: int = 0
    first_bad_line: int = 0
    sample: bytearray = field(default_factory=bytearray)  # of the bad lines

    @classmethod
    def take(cls, file: IO[bytes]) -> "_Census":
        census = cls()
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        while line := file.readline(_LINE_BYTES):
            census.lines += 1
            if line.isascii():
                continue
            text = decoder.decode(line, final=len(line) < _LINE_BYTES)
            bad = len(UNDECODED.findall(text))
            if not bad or len(_DECODED.findall(text)) > 2 * bad:
                census.good_lines += 1
                continue
            census.bad_lines += 1
            census.first_bad_line = census.first_bad_line or census.lines
            if len(census.sample) < _SAMPLE_BYTES:
                census.sample += line
        return census


def _guess(sample: bytes) -> tuple[str, bool]:
    """The likeliest Windows code page, and whether it is safe to go by."""
    foreign = sum(byte > 127 for byte in sample)
    if 50 * len(_NOT_WESTERN.findall(sample)) < foreign and 3 * foreign < len(sample):
        return "cp1252", True
    for encoding, common_part, script, share in _SCRIPTS:
        letters = _DECODED.findall(sample.decode(common_part, "replace"))
        typical = sum(bool(script.match(letter)) for letter in letters)
        if "\ufffd" not in letters and typical >= max(10, share * len(letters)):
            return encoding, True
    from charset_normalizer import from_bytes

    matches = list(from_bytes(sample, cp_isolation=_OTHER_CODE_PAGES))
    if not matches:
        return "cp1252", False
    best = matches[0]
    rivals = [match for match in matches[1:] if str(match) != str(best)]
    clear = all(
        rival.chaos > best.chaos + 0.05 or rival.coherence < best.coherence - 0.2
        for rival in rivals
    )
    return best.encoding, clear and foreign >= 40 and best.chaos < 0.1 and best.coherence > 0.1
