"""Files that hold an array of frames and no timestamps: multi-page TIFF and NPY."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from crossband.errors import CrossbandError
from crossband.frames import Image, Modality
from crossband.limits import check_frame_size

STACK_SUFFIXES = (".tif", ".tiff", ".npy")

_CHANNEL_COUNTS = (1, 3, 4)


@dataclass
class ImageStack:
    """An open file. Use it as a context manager."""

    path: Path
    frame_count: int
    _read_array: Callable[[int], Image]
    close: Callable[[], None] = lambda: None

    def __len__(self) -> int:
        return self.frame_count

    def __enter__(self) -> "ImageStack":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def read_frame(self, index: int) -> Image:
        with _translate_errors(self.path):
            return to_frame_dtype(self._read_array(index))


def open_stack(path: Path, modality: Modality) -> ImageStack | None:
    """Returns None for a TIFF of a single page, which is an ordinary image file."""
    with _translate_errors(path):
        return _open_npy(path) if path.suffix.lower() == ".npy" else _open_tiff(path, modality)


def is_frame_sequence(path: Path, modality: Modality) -> bool:
    """Whether `path` is a stack of more than one frame; False if it is unreadable."""
    try:
        if path.suffix.lower() in STACK_SUFFIXES and (stack := open_stack(path, modality)):
            with stack:
                return len(stack) > 1
    except CrossbandError:  # reported when the file is read as an image
        pass
    return False


def to_frame_dtype(array: Image) -> Image:
    """Converts to uint8, uint16 or float32 in native byte order, and drops a lone channel axis."""
    is_unsigned = array.dtype.kind == "u" and array.itemsize <= 2
    with np.errstate(over="ignore"):  # a float64 no-data value becomes infinite
        image = np.ascontiguousarray(array, f"u{array.itemsize}" if is_unsigned else np.float32)
    return image[..., 0] if image.shape[2:] == (1,) else image


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (CrossbandError, MemoryError):
        raise
    except OSError as error:
        raise CrossbandError(f"cannot read {path}: {error.strerror}") from None
    except Exception:  # the readers and their codecs raise many types for a damaged file
        raise CrossbandError(f"cannot decode {path}: it is corrupt or not an image") from None


def _open_npy(path: Path) -> ImageStack:
    array = np.load(path, mmap_mode="r")
    is_one_frame = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNEL_COUNTS)
    frames = array[None] if is_one_frame else array
    has_frame_shape = frames.ndim == 3 or (frames.ndim == 4 and frames.shape[3] in _CHANNEL_COUNTS)
    if not has_frame_shape or not array.size or array.dtype.kind not in "uif":
        raise CrossbandError(
            f"{path} holds {array.dtype} of shape {array.shape}, not numbers of shape "
            "([frames,] height, width[, channels])"
        )
    check_frame_size(frames.shape[2], frames.shape[1], str(path))
    return ImageStack(path, len(frames), lambda index: np.array(frames[index]))


def _open_tiff(path: Path, modality: Modality) -> ImageStack | None:
    """A radiometric TIFF has a preview beside its data, so pages of one format are selected."""
    import tifffile

    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # damage is reported as an error

    def rank_page(page: Any) -> tuple[int, ...]:
        area, channel_count = page.imagewidth * page.imagelength, page.samplesperpixel
        if modality == "thermal":
            return page.bitspersample, -channel_count, area
        return channel_count > 1, -page.bitspersample, area

    def read_page(index: int) -> Image:
        page = pages[index]
        image = page.asarray(maxworkers=1)
        if page.samplesperpixel > 1:
            image = np.moveaxis(image, page.axes.index("S"), -1)
            return image[..., 2::-1] if page.samplesperpixel >= 3 else image[..., 0]
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            return (page.colormap[::-1].T >> 8).astype(np.uint8)[image]
        return image

    with ExitStack() as stack:
        all_pages: list[Any] = list(stack.enter_context(tifffile.TiffFile(path)).pages)
        if len(all_pages) < 2:
            return None
        best_rank = max(map(rank_page, all_pages))
        pages = [page for page in all_pages if rank_page(page) == best_rank]
        check_frame_size(pages[0].imagewidth, pages[0].imagelength, str(path))
        return ImageStack(path, len(pages), read_page, stack.pop_all().close)
