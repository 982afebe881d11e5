"""What the tests of serving have in common."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import date, timedelta

from harness.lessons import TINY
from harness.waiting import until

CHAT = "/v1/chat/completions"


def question(model=TINY, **settings):
    return {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, **settings}


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def upload_files(client, files):
    return [client.upload(content, name, "user_data").id for name, content in files.items()]


def import_adapter(client, files, **fields):
    return client.post("/v1/models", files=upload_files(client, files), **fields)["id"]


@contextmanager
def project_with_one_replica(admin):
    """For a module's tests to share. Its replica starts with the first request, and stops afterwards."""
    client = admin.in_new_project()
    deployed = client.post("/v1/deployments", model=TINY, compute={"cpus_per_node": 1})
    yield client
    client.http.delete(f"/v1/deployments/{deployed['id']}")


def deployment(client):
    """The project's only one."""
    [only] = client.every("/v1/deployments")
    return only


def replicas(client):
    return [replica for found in client.every("/v1/deployments") for replica in found["replicas"]]


def settled(client, count):
    """The project's replicas, once there are that many and all are ready."""
    return until(lambda: replicas(client), lambda found: [r["ready"] for r in found] == [True] * count)


def pin(client, count=1, **settings):
    client.post("/v1/deployments", model=TINY, min_replicas=count, **settings)
    return settled(client, count)


def served(client, **filters):
    # An instance admin sees every project, and its own is the oldest.
    own = {"project": client.every("/v1/projects")[-1]["id"], "start_date": str(date.today() - timedelta(2))}
    days = client.every("/v1/usage", group_by="day,model", **own, **filters)
    return [day for day in days if day["model"]]


def usage(client, **filters):
    """Requests, input tokens and output tokens by model, over all days."""
    totals = {}
    for day in served(client, **filters):
        before = totals.get(day["model"], (0, 0, 0))
        more = day["requests"], day["input_tokens"], day["output_tokens"]
        totals[day["model"]] = tuple(map(sum, zip(before, more, strict=True)))
    return totals


def await_usage(client, expected, **filters):
    until(lambda: usage(client, **filters), lambda totals: totals == expected, timeout=30)


@contextmanager
def traffic(ask, callers=3, pause=0.02):
    """Calls `ask` over and over, and gives a function that waits for new answers. No call may fail."""
    answers, over = [], threading.Event()

    def call():
        while not over.wait(pause):
            began = time.monotonic()
            answers.append((began, ask()))

    def fresh(count=3 * callers):
        """The different answers to calls that began after this one."""
        now = time.monotonic()

        def enough():
            for caller in running:
                assert not caller.done(), caller.exception()
            later = [answer for began, answer in answers if began > now]
            return len(later) >= count and set(later)

        return until(enough)

    with ThreadPoolExecutor(callers) as threads:
        running = [threads.submit(call) for _ in range(callers)]
        try:
            yield fresh
        finally:
            over.set()
    for caller in running:
        caller.result()


def stays_true(condition):
    """Over several of the service's looks at its deployments, which come once a second."""
    end = time.monotonic() + 4
    until(lambda: not condition() or time.monotonic() > end)
    return condition()
