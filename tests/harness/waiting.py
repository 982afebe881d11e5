import time


def until(probe, accept=bool, timeout=180):
    """The first value of `probe()` that `accept` takes. A timeout shows the last one."""
    deadline = time.monotonic() + timeout
    while not accept(value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        time.sleep(0.1)
    return value
