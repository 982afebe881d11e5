"""What jobs say: many streams of it at once, and that it goes with its job."""

from concurrent.futures import ThreadPoolExecutor

from harness.plotted import Lab
from harness.servers import sql

STEPS = 30


def test_streams_that_share_queries_each_get_their_own_entries_once(up):
    lab = Lab(up.client)
    runs = [lab.start() for _ in range(4)]

    def follow(stream):
        events = list(stream)
        points = [(data["step"], data["data"]["job"]) for name, _, data in events if name == "metrics"]
        return points, "".join(data["text"] for name, _, data in events if name == "log").split()

    streams = {
        (number, logs): lab.client.stream(run.id, logs=logs)
        for number, run in enumerate(runs)
        for logs in (True, False)
    }
    for stream in streams.values():
        next(stream)
    with ThreadPoolExecutor(len(streams) + len(runs)) as pool:
        seen = {key: pool.submit(follow, stream) for key, stream in streams.items()}

        def speak(number, run):
            try:
                for step in range(1, STEPS + 1):
                    run.log([(step, {"job": number})])
                    run.write([f"{number}:{step}"], kind="log", node=0)
            finally:
                run.end()

        list(pool.map(speak, range(len(runs)), runs))
    steps = range(1, STEPS + 1)
    for (number, logs), followed in seen.items():
        lines = [f"{number}:{step}" for step in steps] if logs else []
        assert followed.result() == ([(step, number) for step in steps], lines)


def test_a_deleted_job_takes_its_entries_and_no_others(service):
    lab = Lab(service.client)
    gone, kept = lab.start(), lab.start()
    for run in gone, kept:
        run.log([(1, {"loss": 1e-300, "nul\0": "\0"})])
        run.end()
    lab.client.http.delete(f"/v1/jobs/{gone.id}").raise_for_status()
    assert sql(service.database_url, "SELECT DISTINCT job_id FROM job_events") == kept.id
    (point,) = lab.client.metrics(kept.id)
    assert point["data"] == {"step": 1, "loss": 1e-300, "nul\ufffd": "\ufffd"}
