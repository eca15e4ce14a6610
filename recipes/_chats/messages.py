"""A public message, as the record holds it."""

from collections.abc import Sequence

from autogen_core import Image

from .._database.chats import Json


def public_message(source: str, words: str, images: Sequence[Image] = ()) -> Json:
    message: Json = {"source": source, "content": words}
    return {**message, "images": [image.data_uri for image in images]} if images else message


def without_images(message: Json) -> Json:
    """Return a copy, as an event or the web service gives it. Only a view has its images."""
    return {name: value for name, value in message.items() if name != "images"}


def images_in(content: object) -> list[Image]:
    """Return the images in a message's content, which is a text or a list of parts."""
    return (
        [part for part in content if isinstance(part, Image)] if isinstance(content, list) else []
    )
