"""CURVE keys, in ZeroMQ's certificate files."""

from dataclasses import dataclass
from pathlib import Path

import zmq

from crossband.errors import CrossbandError

KeyFile = str | Path


@dataclass(frozen=True)
class ServerKeys:
    """The daemon's own key pair, and the public keys of the clients that it admits."""

    public: bytes
    secret: bytes
    clients: frozenset[bytes]

    @classmethod
    def load(cls, server_key: Path | None, allow_clients: Path | None) -> "ServerKeys | None":
        if server_key is None and allow_clients is None:
            return None
        if server_key is None or allow_clients is None:
            raise CrossbandError("--server-key and --allow-clients work only together")
        paths = sorted(allow_clients.glob("*.key")) if allow_clients.is_dir() else [allow_clients]
        if not paths:
            raise CrossbandError(f"{allow_clients} holds no .key file, so no client could connect")
        return cls(*read_key_pair(server_key), frozenset(read_key(path)[0] for path in paths))

    def callback(self, domain: str, key: bytes) -> bool:
        """Called by pyzmq's authenticator for each client."""
        return key in self.clients


def create_key_pair(name: Path) -> tuple[Path, Path]:
    """Writes NAME.key and NAME.key_secret as ZeroMQ certificates; neither may exist."""
    paths = Path(f"{name}.key"), Path(f"{name}.key_secret")
    for path in paths:
        if path.exists():
            raise CrossbandError(f"{path} exists, and a key is never replaced")
    public, secret = (key.decode() for key in zmq.curve_keypair())
    certificate = f'metadata\ncurve\n    public-key = "{public}"\n'
    name.parent.mkdir(parents=True, exist_ok=True)
    paths[1].touch(0o600, exist_ok=False)
    paths[1].write_text(f'{certificate}    secret-key = "{secret}"\n')
    paths[0].write_text(certificate)
    return paths


def read_key(path: Path) -> tuple[bytes, bytes | None]:
    from zmq.auth import load_certificate

    if not path.is_file():
        raise CrossbandError(f"no such key file: {path}")
    try:
        public, secret = load_certificate(path)
    except (ValueError, IndexError):
        public, secret = b"", None
    if len(public) != 40 or (secret and len(secret) != 40):
        raise CrossbandError(f"{path} is not a key file; create one with `crossband keys`")
    return public, secret


def read_key_pair(path: Path) -> tuple[bytes, bytes]:
    public, secret = read_key(path)
    if not secret:
        raise CrossbandError(f"{path} holds only a public key; name the .key_secret file")
    return public, secret
