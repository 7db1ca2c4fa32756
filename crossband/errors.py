"""The exception for user errors."""


class CrossbandError(ValueError):
    """Bad input or a bad environment. The message is one line that names the cause."""
