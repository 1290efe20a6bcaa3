"""Pictures, made fit for any model's API."""

import io

from hutch.contract import InvalidRequestError
from hutch.tools._results import Picture

MAX_FILE_BYTES = 32 * 1024 * 1024
SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp")
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP")
"""A picture comes from the guest, so Pillow's rarer decoders never see it."""
_MAX_PIXELS = 64_000_000
_SIDE = 1568
"""Anthropic scales a longer side down to this."""
_PNG_BYTES = 750_000
"""A larger one is a photograph, and goes as JPEG."""


def is_one(start: bytes) -> bool:
    """By a file's first bytes, for one whose name does not say."""
    return start.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8")) or start[8:12] == b"WEBP"


def fit(data: bytes) -> tuple[Picture, str]:
    """The picture, and words for its size. It is always encoded anew: a broken one would fail a whole request."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as opened:
            if opened.width * opened.height > _MAX_PIXELS:
                raise ValueError(f"it has more than {_MAX_PIXELS} pixels")
            image = ImageOps.exif_transpose(opened)
            if image.mode == "I;16":  # Converting would clip its values.
                image = image.point(lambda value: value / 256)
            image = image.convert("RGBA")
    except UnidentifiedImageError:
        raise InvalidRequestError(f"The picture cannot be shown: it is none of {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidRequestError(f"The picture cannot be shown: {error}.") from None
    size = f"{image.width}x{image.height}"
    if max(image.size) > _SIDE:
        image.thumbnail((_SIDE, _SIDE))
        size += f", scaled to {image.width}x{image.height}"
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    flat.save(encoded := io.BytesIO(), "PNG")
    if encoded.tell() <= _PNG_BYTES:
        return Picture("image/png", encoded.getvalue()), size
    flat.save(encoded := io.BytesIO(), "JPEG", quality=85)
    return Picture("image/jpeg", encoded.getvalue()), size
