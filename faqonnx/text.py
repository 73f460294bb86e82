"""Names from users' files, shown as text and nothing more."""


def printable(text: str) -> str:
    """With control characters spelled out, so that they can neither drive a terminal nor break a line or an XML file."""
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)
