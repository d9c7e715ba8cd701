"""Decodes a caller's image to upright RGB pixels, within limits. This module imports pillow."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from ....stages.requests.errors import InvalidRequest
from ...text.content import ImagePart

MAX_BYTES = 20 << 20
MAX_PIXELS = 50_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def own_copy(part: ImagePart) -> bytes | Image.Image:
    """Returns a copy of the file's bytes or of the pixels, which the caller cannot change any more."""
    if isinstance(part.source, Image.Image):
        with _refusing_errors(part.name):
            return _upright_rgb(part.name, part.source)
    url = part.source
    if not isinstance(url, str):
        kind = type(url).__name__
        raise _refusal(f"{part.name} has a {kind} as its image; give a data: URL or a PIL image")
    if url[:5].lower() != "data:":
        rule = "Headrace fetches no remote URL and reads no local path"
        raise _refusal(f"{part.name} is not a data: URL. {rule}: send data:image/png;base64,…")
    header, _, data = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise _refusal(f"{part.name} is a data: URL without base64. Send data:image/png;base64,…")
    size = len(data) * 3 // 4 - data[-2:].count("=")
    if size > MAX_BYTES:
        problem = f"{part.name} has {size:,} bytes; an image may have {MAX_BYTES:,}"
        raise _refusal(f"{problem}. Send a smaller one.")
    try:
        return base64.b64decode(data, validate=True)
    except ValueError as error:
        raise _refusal(f"{part.name} is not valid base64: {error}") from None


def decode(name: str, source: bytes | Image.Image) -> Image.Image:
    """Returns the pixels of what `own_copy` returned."""
    if isinstance(source, Image.Image):
        return source
    with _refusing_errors(name), Image.open(BytesIO(source), formats=_FORMATS) as image:
        _check_size(name, image)  # Looking for a second frame can decode the first.
        # The further frames of a camera's JPEG are previews and depth maps.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            raise _refusal(f"{name} is animated. Send the frames that matter as images of their own.")
        return _upright_rgb(name, image)


def _upright_rgb(name: str, image: Image.Image) -> Image.Image:
    _check_size(name, image)
    image = ImageOps.exif_transpose(image)
    if image.mode == "I;16":  # `convert` would clip at 255.
        image = image.point(lambda value: value / 257)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _check_size(name: str, image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        size = f"{image.width:,} by {image.height:,} pixels"
        raise _refusal(f"{name} is {size}; an image may have from 1 to {MAX_PIXELS:,}. Resize it.")


@contextmanager
def _refusing_errors(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest:
        raise
    except UnidentifiedImageError:
        raise _refusal(f"{name} is not an image in one of these formats: {', '.join(_FORMATS)}") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _refusal(f"{name} has too many pixels; an image may have {MAX_PIXELS:,}. Resize it.") from None
    except Exception as error:  # Each of pillow's decoders has its own way to report damage.
        raise _refusal(f"{name} cannot be decoded: {error}") from error


def _refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "prompt")
