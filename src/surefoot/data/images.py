"""Opens an image from a path, bytes, a URL or a PIL object, upright and in RGB."""

import base64
import hashlib
import io
import math
import pickle
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from surefoot.config.sections import Images
from surefoot.data.rows.messages import UnusableRow
from surefoot.web import http_client

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
"""The image formats that are opened. Some of PIL's other readers start outside programs."""
MAX_DOWNLOAD_BYTES = 2**26
DOWNLOAD_SECONDS = 30
_WEB = ("http://", "https://")
_ORIENTATION = 0x0112
_SIDEWAYS = (5, 6, 7, 8)


def measure(source: Any, settings: Images) -> tuple[int, int]:
    """Returns the size that an image will have once loaded and resized. It detects damage, and keeps no pixels."""
    with _open_image(source, settings) as image:
        size = image.size
        if image is not source and image.format == "JPEG":
            image.draft(None, (1, 1))  # Reads all of the file, at an eighth of the size.
        image.load()
        if image.format != "JPEG":
            size = image.size  # Loading a TIFF turns it upright.
        if image.getexif().get(_ORIENTATION) in _SIDEWAYS:
            size = size[::-1]
        return _fit_size(size, settings.resize_to)


def load(source: Any, settings: Images) -> Image.Image:
    with _open_image(source, settings) as opened:
        image = ImageOps.exif_transpose(opened)
    if image.mode.startswith("I;16"):  # Converting would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB").resize(_fit_size(image.size, settings.resize_to), Image.Resampling.LANCZOS)


def digest(source: Any) -> bytes:
    """Returns a digest of a readable image's content. A URL stands for what it names, to spare a download."""
    if isinstance(source, bytes):
        content = source
    elif isinstance(source, Image.Image):
        content = pickle.dumps(source)  # The pixels, with their mode, palette and orientation.
    elif str(source).startswith(("data:", *_WEB)):
        content = str(source).encode()
    else:
        content = Path(str(source).removeprefix("file://")).read_bytes()
    return hashlib.sha256(content).digest()


def _fit_size(size: tuple[int, int], pixels: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(pixels / (size[0] * size[1])))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


@contextmanager
def _open_image(source: Any, settings: Images) -> Iterator[Image.Image]:
    name = "its image"
    if isinstance(source, str) and not source.startswith("data:"):
        name += f" {source[:200]}"
    too_large = UnusableRow(f"{name} has more than images.max_pixels={settings.max_pixels} pixels")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            context: AbstractContextManager[Image.Image]
            if isinstance(source, Image.Image):
                context = nullcontext(source)  # The caller's image stays open.
            else:
                context = Image.open(_path_or_stream(source, settings), formats=FORMATS)
        with context as image:
            if image.width * image.height > settings.max_pixels:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise UnusableRow(f"{name} does not exist") from None
    except Image.UnidentifiedImageError:
        raise UnusableRow(f"{name} is damaged, or is none of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise UnusableRow(f"{name} cannot be read ({error})") from None


def _path_or_stream(source: Any, settings: Images) -> Any:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    if not isinstance(source, str) and not hasattr(source, "__fspath__"):
        raise UnusableRow(f"its image is a {type(source).__name__}, not a path, bytes or a PIL image")
    if str(source).startswith("data:"):
        return io.BytesIO(base64.b64decode(source.partition(",")[2]))
    if not str(source).startswith(_WEB):
        return str(source).removeprefix("file://")
    if not settings.urls:
        raise UnusableRow("its image is a URL, and those are fetched only with images.urls=true")
    return _download(source)


def _download(url: str) -> io.BytesIO:
    from httpx2 import HTTPError, InvalidURL

    content = bytearray()
    try:
        with http_client(DOWNLOAD_SECONDS) as client, client.stream("GET", url, follow_redirects=True) as response:
            for chunk in response.raise_for_status().iter_bytes():
                content += chunk
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise UnusableRow(f"its image is a download of more than {MAX_DOWNLOAD_BYTES >> 20} MB")
    except (HTTPError, InvalidURL) as error:
        raise OSError(error) from None
    return io.BytesIO(content)
