"""Reads an image's file, checks it against its pin, and decodes it into what a person sees."""

import base64
import hashlib
import io
import warnings
from typing import TYPE_CHECKING

import numpy as np

from truetune.data.strict_json import RowError
from truetune.errors import first_line, quote

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000
MAX_BYTES = 2**27
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
SHRINK_IT = "Save a smaller copy, and import the rows again."


def data_url(content: bytes, format: str) -> str:
    """Returns a URL that holds the image itself. `read_image` takes one in place of a path."""
    return f"data:image/{format};base64,{base64.b64encode(content).decode()}"


def from_data_url(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    try:
        if header.lower().startswith("data:") and header.lower().endswith(";base64"):
            return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        pass
    raise RowError(f"the image {quote(url)} is no data URL in Base64", "Write it as data:image/png;base64,...")


def read_image(path: str, sha256: str | None = None) -> bytes:
    """Returns the bytes of an image's file or URI. Raises if they aren't those of the pin `sha256`."""
    if path.startswith("data:"):
        return from_data_url(path)
    from truetune.storage.location import locate  # a served model has this module, and reads no files

    try:
        with locate(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise RowError(
            f"the image {quote(path, 300)} can't be read ({cause})", "Restore it, or correct its path."
        ) from None
    if len(content) > MAX_BYTES:
        raise RowError(f"the image {quote(path, 300)} is over {MAX_BYTES // 2**20} MiB, the limit", SHRINK_IT)
    if sha256 and hashlib.sha256(content).hexdigest() != sha256:
        raise RowError(
            f"the image {quote(path, 300)} has changed, since its SHA-256 isn't the row's",
            "Restore it; or if the change is meant, import the rows again.",
        )
    return content


def decode(content: bytes, name: str) -> "Image":
    """Returns the image upright, in 8-bit sRGB, and on white where it is transparent. `name` is for messages."""
    from PIL import Image, ImageOps

    too_large = RowError(f"the image {quote(name, 300)} has over {MAX_PIXELS:,} pixels, the limit", SHRINK_IT)
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's own about size, and about odd EXIF data
            image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            image.load()
            return _in_srgb(ImageOps.exif_transpose(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise RowError(
            f"the image {quote(name, 300)} is damaged, or is in none of the formats {', '.join(FORMATS)}",
            "Save it again as one of those.",
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise RowError(f"the image {quote(name, 300)} is damaged ({first_line(error)})", "Save it again.") from None


def _in_srgb(image: "Image") -> "Image":
    from PIL import Image

    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these to white
        white = 1 if image.mode == "F" else 2**16 - 1
        image = Image.fromarray((np.asarray(image, np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8))
    opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    colours = _through_profile(image if image.mode in ("CMYK", "L") else image.convert("RGB"), profile)
    return Image.composite(colours, Image.new("RGB", image.size, "white"), opacity) if opacity else colours


def _through_profile(image: "Image", profile: bytes | None) -> "Image":
    """Converts to sRGB through the file's colour profile. As in a browser, a broken profile is passed over."""
    if not profile:
        return image.convert("RGB")
    from PIL import ImageCms

    try:
        converted = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:
        converted = None
    return converted or image.convert("RGB")
