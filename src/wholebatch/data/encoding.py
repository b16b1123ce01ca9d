"""Which encoding some bytes are in."""

import chardet


def detect_encoding(sample: bytes) -> str:
    text = sample.decode("utf-8", "replace")
    # chardet rules UTF-8 out for one stray byte, so a file with one damaged row would have all its rows misread.
    if 0 < 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")):
        sample = text.encode()
    found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_MAC)[
        "encoding"
    ]
    return found if found and found != "ascii" else "utf-8"
