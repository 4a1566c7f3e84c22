"""An input behind a URL, such as `s3://bucket/rows/`. It is read several times, so it is copied."""

import os
import posixpath
import re
from pathlib import Path

from blockq.producer.tables.extra import require_extra
from blockq.protocol.errors import SetupError


def is_url(origin: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://", origin))


def shown_url(url: str) -> str:
    """Without a password or a signature."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", url)


def fetch(url: str, folder: str) -> str:
    """Copy what the URL names into the folder. Returns the path or glob that stands for it."""
    require_extra("reading a URL", "fsspec")
    import fsspec

    try:
        store, path = fsspec.core.url_to_fs(url)
        plain = path.partition("?")[0]
        if "*" in plain:
            root, pattern = posixpath.dirname(plain.partition("*")[0]), "**"
            files = [name for name in store.glob(path) if store.isfile(name)]
        elif store.isfile(path):
            root, pattern = posixpath.split(plain)
            files = [path]
        else:
            root, pattern, files = path, "", store.find(path)
        if not files:
            raise FileNotFoundError("there is no such file")
        for name in files:
            target = Path(folder, posixpath.relpath(name.partition("?")[0], root or ".")).resolve()
            if target.is_relative_to(Path(folder).resolve()):
                target.parent.mkdir(parents=True, exist_ok=True)
                store.get_file(name, str(target))
    except Exception as error:  # each kind of store has errors of its own
        cause = str(error).replace(url, shown_url(url)).partition("?")[0] or type(error).__name__
        raise SetupError(f"cannot read {shown_url(url)}: {cause}") from None
    return os.path.join(folder, pattern)
