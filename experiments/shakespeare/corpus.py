"""Tiny Shakespeare, compiled by Andrej Karpathy for char-rnn (MIT licence; the plays are public domain)."""

import hashlib
import os
from pathlib import Path
from urllib.request import urlopen

from framework.core.errors import ConfigError, require

URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def download(url: str = URL, sha256: str = SHA256) -> Path:
    """Return the corpus's path in the user's cache. Unless it is there with this checksum, fetch it from `url`."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "framework", "tinyshakespeare.txt")
    if path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == sha256:
        return path
    try:
        with urlopen(url, timeout=30) as response:
            text = response.read(2**24)
    except OSError as error:
        raise ConfigError(f"{url} could not be fetched ({error}). Set data.path to a copy, or to any text.") from error
    require(hashlib.sha256(text).hexdigest() == sha256, f"What {url} sent does not have the corpus's SHA-256.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")  # Several ranks and jobs may be downloading at once.
    draft.write_bytes(text)
    return draft.replace(path)
