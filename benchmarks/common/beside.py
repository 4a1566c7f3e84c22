"""Measures what one tenant's heavy calls do to another's short ones, and to each role's memory."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from statistics import median

from benchmarks.common.figures import Figure
from benchmarks.common.memory import resident_megabytes
from blockq.settings.http import GatewaySettings
from blockq.settings.runner import JobsSettings
from blockq.supervisor.pipeline import Pipeline
from blockq.supervisor.plan import Plan

CHAT = "/v1/chat/completions"
SHORT_CHAT = CHAT, {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
_BOUNDARY = "between-the-parts"


def encoded(body):
    """Ahead of time, since encoding would hold up this process's own short calls."""
    return body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()


class Tenant:
    """Its name is its key too."""

    def __init__(self, url, name):
        self._host, self.name = url.removeprefix("http://"), name

    def call(self, path, body=None, leave_after=None, kind="application/json"):
        """The status and the content. A caller who has left after so many seconds gets None."""
        headers = {"Authorization": f"Bearer {self.name}", "Content-Type": kind}
        with closing(HTTPConnection(self._host, timeout=600)) as connection:
            method, content = ("GET", None) if body is None else ("POST", encoded(body))
            connection.request(method, path, content, headers)
            if leave_after is not None:
                time.sleep(leave_after)
                return None, b""
            response = connection.getresponse()
            return response.status, response.read()

    def get(self, path, body=None, **options):
        """The reply of a call that must succeed."""
        status, content = self.call(path, body, **options)
        if status != 200:
            raise SystemExit(f"{self.name}'s call of {path} got a {status}: {content[:300]}")
        return json.loads(content)

    def many(self, count, path, body=None, **options):
        """The same call so many times at once. Returns their statuses in words."""
        body = body and encoded(body)
        with ThreadPoolExecutor(count) as pool:
            statuses = list(pool.map(lambda _: self.call(path, body, **options)[0], range(count)))
        return ", ".join(f"{statuses.count(one)} x {one or 'left'}" for one in set(statuses))

    def upload(self, content):
        part = f'--{_BOUNDARY}\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n'
        head = part % ("purpose", "") + "batch\r\n" + part % ("file", '; filename="rows.jsonl"')
        body = head.encode() + content + f"\r\n--{_BOUNDARY}--\r\n".encode()
        return self.get("/v1/files", body, kind=f"multipart/form-data; boundary={_BOUNDARY}")["id"]

    def start_batch(self, file_id, endpoint):
        return self.get("/v1/batches", {"input_file_id": file_id, "endpoint": endpoint})["id"]

    def await_batch(self, batch_id, busy=("validating", "in_progress", "finalizing", "cancelling")):
        while (batch := self.get(f"/v1/batches/{batch_id}"))["status"] in busy:
            time.sleep(0.05)
        return batch


class Neighbours:
    def __init__(self, pipeline):
        self.pipeline = pipeline
        self.heavy, self.other = Tenant(pipeline.http, "heavy"), Tenant(pipeline.http, "other")

    def beside(self, case, load, short=SHORT_CHAT, settle=2.0):
        """`load` returns in words how it has fared. `short` is a path and a body, or a function.

        It goes on for `settle` seconds, since a caller may have left its work behind.
        """
        call = short if callable(short) else lambda: self.other.get(*short)
        idle = median(_timed(call) for _ in range(7))
        before = self._memory()
        peaks, waits, failures, over = dict(before), [], [], threading.Event()

        def keep_calling():
            while not over.wait(0.05):
                try:
                    waits.append(_timed(call))
                except SystemExit as failure:
                    failures.append(str(failure))

        def keep_weighing():
            while not over.wait(0.02):
                peaks.update({name: max(peaks[name], now) for name, now in self._memory().items()})

        with ThreadPoolExecutor(2) as pool:
            watching = [pool.submit(keep_calling), pool.submit(keep_weighing)]
            try:
                started = time.perf_counter()
                outcome = f"{load()} in {time.perf_counter() - started:.1f} s"
                time.sleep(settle)
            finally:
                over.set()
        for future in watching:
            future.result()
        basis = f"the slowest of {len(waits)}; idle {idle:.3f} s; the load: {outcome}"
        basis += f"; {len(failures)} failed: {failures[0]}" if failures else ""
        longest = max(waits, default=idle) - idle
        yield Figure(f"{case}: s more for a short call (at most 1)", longest, basis, bool(failures))
        growth = {name: peaks[name] - before[name] for name in before}
        basis = ", ".join(f"{name} {grown:.0f}" for name, grown in growth.items())
        roles = max(grown for name, grown in growth.items() if name != "redis")
        yield Figure(f"{case}: MB that a role grows by (at most 500)", roles, basis)

    def refusal(self, case, path, body):
        body, started = encoded(body), time.perf_counter()
        status, content = self.heavy.call(path, body)
        taken, refused = time.perf_counter() - started, 400 <= status < 500
        said = json.loads(content)["error"]["message"] if refused else "it was not refused"
        yield Figure(f"{case}: s to refuse (at most 1)", taken, f"{status}: {said}", not refused)

    def limit_redis(self, megabytes):
        self.pipeline.link.call("CONFIG", "SET", "maxmemory", round(megabytes * 2**20))

    def _memory(self):
        return {name: resident_megabytes(pid) for name, pid in self.pipeline.pids.items()}


@contextmanager
def neighbours(model, gateway=None, **settings):
    """Two tenants of a new pipeline that has every role. `gateway` holds settings of that one."""
    served = GatewaySettings(port=0, api_keys="heavy:heavy,other:other", **gateway or {})
    plan = replace(Plan.of(model=model, **settings), gateway=served, jobs=JobsSettings())
    with Pipeline(plan) as pipeline:
        yield Neighbours(pipeline)


def _timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
