"""Keeping the secrets in camera URLs out of everything that is shown or sent.

A secret can be anywhere in a URL, so only its scheme, host, port, query keys and ordinary path
words are shown. Mistyped URLs are recognized too, and so are those that `Path` has normalized.
"""

import re

_HIDDEN = "***"

_SCHEME = r"\b[a-z][a-z\d]+:/+"
_CREDENTIALS = (
    # Greedy up to the next URL, as passwords contain unescaped "@", "/" and spaces.
    re.compile(
        rf"({_SCHEME})(?!/|\*\*\*@)(?:[^\s/:]*:(?:(?!\s{_SCHEME}).){{0,512}}|[^\s/]+)@", re.I
    ),
    re.compile(r"""((?<![^\s/'"=]))[^\s/:'"=]{1,64}:(?![\s/])(?:(?!://).){0,256}(?<!\*\*\*)@"""),
)
_NETWORK_PREFIX = (
    rf"(?!tcp:|ipc:|file:){_SCHEME}(?:\*\*\*@)?",
    r"\*\*\*@",
    r"\b(?:rtsp|rtmp|http)s?[:;/]+(?=[\w-]+(?:\.[\w-]+)+[:/?])",  # a mistyped "://"
    r"(?<![\w.])(?=\d+\.\d+\.\d+\.\d+(?::\d+)?[/?]|[a-z][\w.-]{0,253}:\d+[/?])",  # no scheme
)
_URL = re.compile(
    rf"""((?:{"|".join(_NETWORK_PREFIX)})(?:[\w.-]+|\[[\w:.%]+\])(?::\d{{1,5}}(?![\w]))?)"""
    r"""(\S*?)(?=[:;,.)'"`]*(?:\s|$))""",
    re.I,
)
_QUERY_VALUE = re.compile(
    r"""((?:[?&]\w{1,24}|pass\w{0,8}|pwd|token|secret)=)[^&\s]*?(?=&|[:;,.)'"`]*(?:\s|$))""", re.I
)
_PATH_WORD = (
    r"(?:\d{1,3}|(?:[a-z]|api|avc|axis|bin|cam|camera|cgi|ch|channels?|hevc|image|index|ir|isapi|"
    r"jpe?g|live|m3u8|main|media|metrics|mjpe?g|mp4|mpeg4|onvif|preview|profile|realmonitor|rgb|"
    r"sdp|amp|snapshot|stream|streaming|sub|thermal|ts|video|visible)\d{0,3})"
)
_SAFE_SEGMENT = re.compile(rf"(?:{_PATH_WORD}(?:[._-]{_PATH_WORD}){{0,2}})?", re.I)
_QUERY_KEY = re.compile(r"[a-z_]{1,24}=", re.I)


def redact_secrets(text: str) -> str:
    """Returns `text` with `***` for each part of a URL that is not known to be safe."""
    for pattern in _CREDENTIALS:
        text = pattern.sub(rf"\1{_HIDDEN}@", text)
    text = _URL.sub(lambda url: url[1] + _redact_resource(url[2]), text)
    return _QUERY_VALUE.sub(rf"\1{_HIDDEN}", text)


def _redact_resource(resource: str) -> str:
    """Redacts what follows a URL's host and port."""
    path, separator, query = resource.partition("?")
    segments = [part if _SAFE_SEGMENT.fullmatch(part) else _HIDDEN for part in path.split("/")]
    keys = [_QUERY_KEY.match(parameter) for parameter in query.split("&") if query]
    return (
        "/".join(segments)
        + separator
        + "&".join(f"{key[0] if key else ''}{_HIDDEN}" for key in keys)
    )
