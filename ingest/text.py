"""Turns a file's bytes into text, for every format that people edit: JSON, YAML and CSV."""

import codecs
import json


def decode_text(content: bytes, encoding: str | None = None, *, truncated: bool = False) -> str:
    """Decodes a file, without its byte order mark.

    Without an `encoding` it must be UTF-8, UTF-16 or UTF-32, which the first bytes tell apart. A
    legacy code page is never guessed, since Windows-1252 accepts nearly any bytes and would garble
    GBK or Cyrillic in silence. With `truncated`, an incomplete last character is left out.

    Raises:
        UnicodeError: It does not decode. The message goes after the file's name.
    """
    codec = encoding or json.detect_encoding(content)
    try:
        text = codecs.getincrementaldecoder(codec)().decode(content, final=not truncated)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnicodeError(
            f"is not {encoding or error.encoding.upper()}: line {line} is in another encoding, "
            "such as Windows-1252 or GBK"
        ) from None
    return text.removeprefix("\ufeff")
