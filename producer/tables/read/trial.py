"""Whether a library can decode a file in so much memory, where nothing in the file tells.

A decoder cannot be stopped from inside, so it is tried in a process that has a limit. This module
is also that process's program, and so imports nothing of blockq's.
"""

import json
import os
import resource
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import IO, Any

_TOO_LARGE = 3


def fits(decode: Callable[..., None], file: IO[bytes], most_bytes: int, *arguments: Any) -> bool:
    """`decode` is a function of this module. A damaged file fits: its reader says what is wrong."""
    descriptor = file.fileno()
    place = os.lseek(descriptor, 0, os.SEEK_CUR)
    try:
        ended = subprocess.run(
            [sys.executable, "-P", __file__, decode.__name__, str(most_bytes)],
            input=json.dumps([descriptor, *arguments]).encode(),
            pass_fds=[descriptor],
            # Arrow's own allocator reserves a gigabyte at once, and each thread has a stack.
            env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
    finally:
        os.lseek(descriptor, place, os.SEEK_SET)
    return ended.returncode != _TOO_LARGE and ended.returncode >= 0  # Rust aborts


def load_sheets(file: IO[bytes], limit: Callable[[], None], names: list[str] | None) -> None:
    """None stands for all."""
    from python_calamine import CalamineError, CalamineWorkbook

    limit()
    book, loaded = CalamineWorkbook.from_filelike(file), []
    for name in book.sheet_names if names is None else names:
        with suppress(CalamineError):
            loaded.append(book.get_sheet_by_name(name))


def read_parquet(file: IO[bytes], limit: Callable[[], None], steps: list[list[int]]) -> None:
    """For each row group to try: its number, the rows in a batch, and the rows to read."""
    import pyarrow.parquet as pq

    limit()
    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    for group, batch_rows, rows in steps:
        for batch in parquet.iter_batches(batch_rows, [group], use_threads=False):
            if (rows := rows - len(batch)) <= 0:
                break


def read_arrow(file: IO[bytes], limit: Callable[[], None], rows: int | None) -> None:
    import_module("pyarrow")
    limit()
    for batch in arrow_batches(file)[1]:
        if rows is not None and (rows := rows - len(batch)) <= 0:
            break


def arrow_batches(file: IO[bytes]) -> tuple[Any, Iterator[Any]]:
    """The schema and the batches of a file or a stream."""
    from pyarrow import ipc

    options = ipc.IpcReadOptions(use_threads=False)
    file.seek(0)
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        stream = ipc.open_stream(file, options=options)
        return stream.schema, iter(stream)
    whole = ipc.open_file(file, options=options)
    return whole.schema, map(whole.get_batch, range(whole.num_record_batches))


def _limit(more_bytes: int) -> None:
    """On top of what the libraries have taken so far."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError), open("/proc/self/statm") as sizes:
        most = int(sizes.read().split()[5]) * resource.getpagesize() + more_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def _main(name: str, most_bytes: str) -> None:
    descriptor, *arguments = json.load(sys.stdin)
    with open(descriptor, "rb") as file:
        file.seek(0)
        try:
            globals()[name](file, lambda: _limit(int(most_bytes)), *arguments)
        except (MemoryError, OSError) as error:
            # Arrow's Parquet reader passes on only the words of a failed allocation.
            words = ("out of memory", "bad_alloc", "allocation error")
            if isinstance(error, MemoryError) or any(word in str(error).lower() for word in words):
                os._exit(_TOO_LARGE)


if __name__ == "__main__":
    _main(*sys.argv[1:])
