"""Images as clients send them."""

import base64
import io


def file_of(image, format="PNG", **settings):
    with io.BytesIO() as file:
        image.save(file, format, **settings)
        return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def part_of(image):
    """`image` is a picture, a file's bytes or a URL."""
    url = image if isinstance(image, str) else data_url(image if isinstance(image, bytes) else file_of(image))
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}
