"""ROS messages and bags, without ROS."""

from collections.abc import Iterator
from contextlib import contextmanager

from crossband.errors import CrossbandError


@contextmanager
def require_ros_extra(purpose: str) -> Iterator[None]:
    """Wraps imports of the libraries that the `ros` extra brings."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CrossbandError(
            f"{purpose} needs {error.name}, from the extra crossband[ros]: run "
            "`pip install '.[ros]'` in the checkout"
        ) from None
