"""Turns images into features between the engine's steps, and remembers them. Imports pillow."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....models.devices.interface import Device
from ....models.devices.thread import start_compute_thread
from ....models.vision.interface import ImageEncoder
from ....stages.requests.errors import InvalidRequest, RequestFailed
from ...text.content import ImagePart, image_parts
from .image_files import decode, own_copy
from .image_inputs import ImageInput

MAX_IMAGES = 32
CACHE_BYTES = 256 << 20

_Key = tuple[str, bytes]  # A request's salt and a picture's digest.


class ImageFeatures:
    def __init__(self, encoder: ImageEncoder, device: Device, hidden: int, threads: int) -> None:
        """Blocks while it starts a thread. `close` ends its threads, after the device has closed."""
        self._encoder = encoder
        self._device = device
        self._hidden = hidden
        self._features: OrderedDict[_Key, NDArray[np.float32]] = OrderedDict()  # The longest unused first.
        # One picture at a time: that bounds the tiles in memory, and a twin finds its features ready.
        self._turn = asyncio.Lock()
        # Not the admission thread, where a large file would hold up every other request.
        self._pixels = ThreadPoolExecutor(1, thread_name_prefix="headrace-images")
        # Beside the native kernels, torch has one core on the compute thread. Changing that for each piece
        # would also change the host's default, so the compute thread lends its turn to one that has all.
        self._wide = start_compute_thread(threads) if device.torch_device.type == "cpu" else None

    async def open(self, prompt: object) -> list[ImageInput]:
        """Checks a prompt's images. Without any it does not yield, so other requests keep their order."""
        parts = image_parts(prompt)
        if len(parts) > MAX_IMAGES:
            raise InvalidRequest(f"prompt has {len(parts):,} images; it may have {MAX_IMAGES}", "prompt")
        return [await asyncio.wrap_future(self._pixels.submit(self._open, part)) for part in parts]

    async def encode(self, pictures: Sequence[ImageInput], salt: str) -> None:
        """Writes each picture's features."""
        for picture in pictures:
            key = (salt, picture.digest)
            if not self._recall(key, picture):
                async with self._turn:
                    if not self._recall(key, picture):
                        await self._encode(picture)
                        self._remember(key, picture)

    def close(self) -> None:
        self._pixels.shutdown(cancel_futures=True)
        if self._wide:
            self._wide.shutdown()

    def _open(self, part: ImagePart) -> ImageInput:
        source = own_copy(part)
        image = decode(part.name, source)
        layout = self._encoder.layout(image, part.tiled)
        digest = hashlib.sha256(repr((image.size, layout.tiles, part.tiled)).encode())
        digest.update(image.tobytes())
        return ImageInput(
            name=part.name,
            digest=digest.digest(),
            token_id=self._encoder.token_id,
            text=layout.text,
            tiles=lambda: self._encoder.tiles(decode(part.name, source), part.tiled),
            features=np.empty((layout.tiles, self._encoder.tile_tokens, self._hidden), np.float32),
        )

    async def _encode(self, picture: ImageInput) -> None:
        """Each tile goes alone, so its bits depend on nothing else. Steps run between any two pieces."""
        try:
            tiles = await asyncio.wrap_future(self._pixels.submit(picture.tiles))
            for value, features in zip(tiles, picture.features, strict=True):
                for piece in self._encoder.pieces:
                    value = await self._device.compute(partial(self._run, piece, value)).wait()
                features[:] = value.numpy()
        except Exception as error:
            raise RequestFailed(f"{picture.name} could not be encoded: {error!r}") from error

    def _run(self, piece: Callable[[Any], Any], value: Any) -> Any:
        return self._wide.submit(piece, value).result() if self._wide else piece(value)

    def _recall(self, key: _Key, picture: ImageInput) -> bool:
        if known := key in self._features:
            self._features.move_to_end(key)
            picture.features[:] = self._features[key]
        return known

    def _remember(self, key: _Key, picture: ImageInput) -> None:
        self._features[key] = picture.features
        size = sum(features.nbytes for features in self._features.values())
        while size > CACHE_BYTES:
            size -= self._features.popitem(last=False)[1].nbytes
