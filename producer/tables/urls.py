"""URLs such as `s3://bucket/rows/`, which fsspec opens: of inputs, outputs and job stores."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from blockq.protocol.errors import BlockqError, SetupError
from blockq.settings.extras import require_extra


def is_url(origin: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://", origin))


def shown_url(url: str) -> str:
    """Without a password or a signature."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*", "", url)


def require_libraries(url: str, purpose: str) -> None:
    """`purpose` is the subject of a sentence, as "reading a URL"."""
    require_extra("tables", purpose, "fsspec")
    if url.startswith("s3://"):
        require_extra("s3", f"{purpose} on S3", "s3fs")


def open_url(url: str, purpose: str, **options: bool) -> tuple[Any, str]:
    """Its file system, and its path there. Some kinds connect at once."""
    require_libraries(url, purpose)
    import fsspec

    files, path = fsspec.core.url_to_fs(url, **options)
    return files, path


@contextmanager
def naming_url(verb: str, url: str) -> Iterator[None]:
    """Each kind of store has errors of its own, which may quote the URL's secrets."""
    try:
        yield
    except BlockqError:
        raise
    except Exception as error:
        cause = str(error).replace(url, shown_url(url)).partition("?")[0] or type(error).__name__
        raise SetupError(f"cannot {verb} {shown_url(url)}: {cause}") from None
