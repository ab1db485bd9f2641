import base64
import http.server
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image
from tiny_vlm import as_bytes, noise

from surefoot.config.sections import Images
from surefoot.data.images import load, measure
from surefoot.data.rows.messages import UnusableRow


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_photo_taken_sideways_is_upright(kind):
    upright, exif = Image.new("RGB", (40, 20), "white"), Image.Exif()
    upright.paste("black", (0, 0, 20, 20))
    exif[0x0112] = 6
    stored = as_bytes(upright.rotate(90, expand=True), kind, exif=exif)
    image = load(stored, Images())
    assert image.size == measure(stored, Images()) == (40, 20)
    assert max(image.getpixel((5, 10))) < 20 < 235 < min(image.getpixel((35, 10)))


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "PNG", (127, 127, 127)),
        (Image.new("L", (4, 4), 70), "PNG", (70, 70, 70)),
        (Image.fromarray(np.full((4, 4), 2**15, np.uint16)), "PNG", (128, 128, 128)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", (255, 0, 0)),
        (Image.new("RGB", (4, 4), "blue").convert("P"), "GIF", (0, 0, 255)),
    ],
)
def test_any_mode_looks_as_it_does_on_a_white_page(image, kind, colour):
    for source in (image, as_bytes(image, kind)):
        assert load(source, Images()).getpixel((1, 1)) == pytest.approx(colour, abs=2)


def test_every_kind_of_source_gives_the_same_pixels(tmp_path):
    content = as_bytes(noise(0))
    (tmp_path / "a.png").write_bytes(content)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request).start()
        written = f"data:image/png;base64,{base64.b64encode(content).decode()}"
        for source in (content, tmp_path / "a.png", written, f"http://127.0.0.1:{server.server_port}/a"):
            assert load(source, Images(urls=True)).tobytes() == noise(0).tobytes()


def test_a_large_image_is_scaled_down():
    settings = Images(resize_to=600)
    assert load(noise(0, 90, 60), settings).size == measure(as_bytes(noise(0, 90, 60), "JPEG"), settings) == (30, 20)


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_file_is_refused_from_its_header(side):
    content, header = as_bytes(noise(0)), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    with pytest.raises(UnusableRow, match=r"images\.max_pixels"):
        measure(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:], Images())


def test_a_jpeg_that_was_cut_short_is_found():
    with pytest.raises(UnusableRow, match="truncated"):
        measure(as_bytes(noise(0, 200, 200), "JPEG")[:5000], Images())
