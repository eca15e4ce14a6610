"""The two methods through which AutoGen reads and writes each image of a state.

AutoGen has no setting for them, and its messages call them on its own class, never on a subclass.
"""

from collections.abc import Callable

from autogen_core import Image

Decode = Callable[[str], Image]
Encode = Callable[[Image], str]


def wrap_image_coding(
    around_decode: Callable[[str, Decode], Image], around_encode: Callable[[Image, Encode], str]
) -> None:
    """Route Image.from_base64 and Image.to_base64 through functions that also get the original."""
    decode, encode = vars(Image)["from_base64"].__func__, Image.to_base64

    def from_base64(cls: type[Image], base64_str: str) -> Image:
        original: Decode = decode.__get__(cls)
        return around_decode(base64_str, original) if cls is Image else original(base64_str)

    def to_base64(self: Image) -> str:
        return around_encode(self, encode)

    Image.from_base64 = classmethod(from_base64)  # type: ignore[method-assign, assignment]
    Image.to_base64 = to_base64  # type: ignore[method-assign]
