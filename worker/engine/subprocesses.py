"""Calls a function in a child process, where it can neither crash the worker nor hold its GIL.

Calls and replies are pickles on the child's standard input and output. `multiprocessing` does not
serve here: it runs the user's `__main__` again, and a `Connection` reads each reply in two parts,
after each of which the caller waits for the GIL.
"""

import copyreg
import dataclasses
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from logging.handlers import QueueHandler
from operator import attrgetter
from typing import Any, Generic, ParamSpec, TypeVar

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

STACK_BYTES = 8 << 20  # of the child's calls; what a thread has by default differs by system


class SubprocessDied(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(f"a child process of the worker has ended with status {status}")
        self.status = status  # the negative of a signal's number, if one ended it


class Subprocess(Generic[Arguments, Result]):
    """Stands for the function that `make(*arguments)` returns in a new process.

    One thread may call it at a time. The child's exceptions and log records arrive here. It ends
    as soon as this process does, even in the middle of a call.
    """

    def __init__(
        self, make: Callable[..., Callable[Arguments, Result]], *arguments: Any, quiet: bool = False
    ) -> None:
        """A child that is `quiet` prints nothing, not even when it crashes."""
        # A tokenizer's own code lies in a folder that transformers has added to the path.
        # The current folder is left out, since its files may bear any library's name.
        path = [p for p in sys.path if os.path.exists(p) and not os.path.samefile(p, os.curdir)]
        watched, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        with os.fdopen(watched, "rb"):
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(watched), *path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL if quiet else None,
                pass_fds=[watched],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
                start_new_session=True,  # Ctrl-C is for the worker, which still needs the child
            )
        try:
            self._exchange((logging.getLogger("blockq").getEffectiveLevel(), make, arguments))
        except BaseException:
            self.close()
            raise

    def __call__(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        """Raises what the function does, or SubprocessDied."""
        result: Result = self._exchange((arguments, named))
        return result

    def is_alive(self) -> bool:
        return self._child.poll() is None

    def close(self) -> None:
        self._child.kill()
        self._lifeline.close()
        with suppress(OSError, ValueError):
            self._child.communicate()

    def _exchange(self, message: Any) -> Any:
        assert self._child.stdin
        assert self._child.stdout
        pickled = pickle.dumps(message)
        try:
            self._child.stdin.write(pickled)
            self._child.stdin.flush()
            result, error, records = pickle.load(self._child.stdout)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            self.close()
            raise SubprocessDied(self._child.wait()) from None
        for record in records:
            logging.getLogger(record.name).handle(record)
        if error:
            raise error
        return result


def try_offload(
    job: str, make: Callable[..., Callable[Arguments, Result]], *arguments: Any
) -> Subprocess[Arguments, Result] | None:
    """For a `job` that is only faster in a child, and that the caller can also do by itself.

    A GPU takes thousands of requests a second. Their Python would otherwise delay each launch.
    """
    try:
        return Subprocess(make, *arguments)
    except Exception as error:  # as for a tokenizer that cannot be pickled
        warn_of_fallback(job, error)
        return None


def warn_of_fallback(job: str, error: Exception) -> None:
    logger.warning("falling back to %s in the engine's process: %s", job, error)


def pickle_by_fields(kind: type[Any]) -> None:
    """For a dataclass that is sent often. Pickle's own way with slots is several times slower."""
    values = attrgetter(*(field.name for field in dataclasses.fields(kind)))
    copyreg.pickle(kind, lambda instance: (kind, values(instance)))


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # libraries print as they please
    records = queue.SimpleQueue[logging.LogRecord]()
    logging.getLogger("blockq").addHandler(QueueHandler(records))

    function = None
    while True:
        message, result, error = pickle.load(sys.stdin.buffer), None, None
        try:
            if function:
                arguments, named = message
                result = function(*arguments, **named)
            else:
                level, make, arguments = message
                logging.getLogger("blockq").setLevel(level)
                function = make(*arguments)
        except Exception as raised:
            error = raised
        pickle.dump((result, error, [records.get() for _ in range(records.qsize())]), replies)
        replies.flush()


def _main(lifeline: str, *path: str) -> None:
    def serve() -> None:
        try:
            _serve()
        finally:
            os._exit(1)

    sys.path += [folder for folder in path if folder not in sys.path]
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()
    os.read(int(lifeline), 1)  # nothing is ever written, so this returns when the parent has gone
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
