"""Downsampled curves: what survives, and that the summaries always agree with the metrics."""

import random
import time

import pytest

import tunery
from harness import tuneryd
from harness.plotted import Lab


@pytest.fixture(scope="module")
def lab(up):
    return Lab(up.client)


def points(curve):
    return list(zip(curve["points"]["x"], curve["points"]["y"], strict=True))


def by_name(answer):
    return {curve["name"]: curve for curve in answer["data"]}


def check(curve, truth, most):
    """`truth` is every point in the range that was asked for."""
    drawn = points(curve)
    assert len(drawn) <= most and set(drawn) <= set(truth) and curve["count"] == len(truth)
    xs = [x for x, _ in truth]
    assert [x for x, _ in drawn] == sorted(x for x, _ in drawn)
    assert (drawn[0][0], drawn[-1][0]) == (min(xs), max(xs))
    # A point may give way only to a more extreme one nearby.
    reach = 2 * (max(xs) - min(xs)) / (most // 2 - 1)
    by_height = sorted(truth, key=lambda point: point[1])
    for x, y in by_height[:40] + by_height[-40:] + truth[:: len(truth) // 40 + 1]:
        near = [height for at, height in drawn if abs(at - x) <= reach]
        assert min(near) <= y <= max(near), (x, y)


@pytest.mark.parametrize(
    ("seed", "length", "gaps"), [(1, 18_000, [1]), (2, 2500, [1, 10, 300]), (3, 1200, [-9, 0, 20])]
)
def test_spikes_survive_at_their_steps_whatever_the_range_and_the_grain(lab, seed, length, gaps):
    rng, run, step, truth = random.Random(seed), lab.start(), 1000, []
    for _ in range(length):
        step += rng.choice(gaps)
        truth.append(
            (
                step,
                rng.choice([-1, 1]) * rng.randrange(1000, 9000)
                if rng.random() < 0.002
                else rng.randrange(99),
            )
        )
    sent = 0
    while sent < length:
        batch = truth[sent : sent + rng.choice([1, 7, 64, 500, 1500])]
        run.log([(step, {"loss": loss}) for step, loss in batch])
        run.write(["a line between the steps"], kind="log", node=0)
        sent += len(batch)

    xs = [x for x, _ in truth]
    for most in 4, 20, 200:
        check(run.curves(points=most)["data"][0], truth, most)
    for _ in range(8):
        (low, high), most = sorted(rng.sample(xs, 2)), rng.choice([4, 11, 50, 200])
        [curve] = run.curves(points=most, **{"from": low, "to": high})["data"]
        check(curve, [(x, y) for x, y in truth if low <= x <= high], most)
    [whole] = run.curves(points=4)["data"]
    assert whole["means"]["y"] == [pytest.approx(sum(y for _, y in truth) / length)]
    run.end()


def test_a_follower_gets_only_what_is_new_until_the_job_goes_back(lab):
    run = lab.start()
    run.log([(step, {"loss": 500 if step == 1100 else 1}) for step in range(1, 1201)])
    first = run.curves(points=10)
    assert first["whole"] and (1100, 500) in points(first["data"][0])
    assert run.curves(after=first["last_id"])["data"] == []

    run.log([(step, {"loss": 2}) for step in range(1201, 1301)])
    more = run.curves(after=first["last_id"])
    assert not more["whole"] and points(more["data"][0]) == [(step, 2) for step in range(1201, 1301)]
    assert more["data"][0]["means"] is None

    run.preempt()
    run.log([(step, {"loss": 3}) for step in range(1001, 1051)])
    again = run.curves(after=more["last_id"], points=10)
    assert again["whole"]
    check(again["data"][0], [(step, 1 if step <= 1000 else 3) for step in range(1, 1051)], 10)
    run.end()


def test_rare_curves_and_values_that_are_not_finite_are_kept(lab):
    run = lab.start()
    odd = {700: "NaN", 1400: "-Infinity", 1500: 1.7e308, 1501: 1.7e308, 1600: "text", 1700: [1]}
    scores = {step: {"full_valid_loss": step} for step in (500, 1000, 1500)}
    run.log([(step, {"loss": odd.get(step, 1), **scores.get(step, {})}) for step in range(1, 2101)])
    curves = by_name(run.curves(points=20))
    assert points(curves["full_valid_loss"]) == [(step, step) for step in scores]
    assert curves["loss"]["not_finite"] == [{"x": 700, "y": "NaN"}, {"x": 1400, "y": "-Infinity"}]
    assert curves["loss"]["count"] == 2096 and max(curves["loss"]["points"]["y"]) > 1e308

    with tunery.Client(lab.client.url, lab.client.key) as sdk:
        [curve] = sdk.jobs.get(run.id).curves("full_valid_loss", start=600, end=1000).data
    assert (curve.name, curve.points.x) == ("full_valid_loss", [1000])
    run.end()


def test_telemetry_has_a_curve_for_each_gpu_of_each_node(lab):
    run, began = lab.start(), int(time.time()) - 1000

    def sample(node, second):
        watts = 900 if (node, second) == (1, 77) else 300
        gpus = [{"index": 0, "power_watts": 100}, {"index": 3, "power_watts": watts, "memory_bytes": None}]
        return {"time": began + second, "node": f"n{node}", "cpu_percent": 50, "gpus": gpus}

    for node in 0, 1:
        run.sample(node, [sample(node, second) for second in range(300)])
    answer = run.curves(type="system", node=1, points=8)
    places = [(curve["name"], curve["node"], curve["gpu"]) for curve in answer["data"]]
    assert places == [("cpu_percent", 1, None), ("power_watts", 1, 0), ("power_watts", 1, 3)]
    assert answer["nodes"] == 2 and (began + 77, 900) in points(answer["data"][2])
    assert len(run.curves(type="system")["data"]) == 6 and run.curves()["data"] == []
    run.end()


def test_endless_names_and_bad_queries_are_bounded(lab):
    run = lab.start()
    run.log([(step, {f"name-{step:03}": step}) for step in range(300)])
    answer = run.curves()
    assert answer["truncated"] and list(by_name(answer)) == [f"name-{step:03}" for step in range(256)]
    assert list(by_name(run.curves(names="name-299,name-007"))) == ["name-007", "name-299"]
    for param, query in (
        ("points", "points=3"),
        ("from", "from=NaN"),
        ("to", "from=2&to=1"),
        ("after", "after=x"),
    ):
        assert lab.client.refusal(400, "GET", f"/v1/jobs/{run.id}/curves?{query}")["param"] == param
    run.end()


def test_curves_have_what_thinning_kept(tmp_path, postgres, s3):
    with tuneryd.apart(tmp_path, postgres, s3, TUNERY_JOB_METRIC_BYTES="100000") as service:
        lab = Lab(service.client)
        run = lab.start()
        for first in 0, 1500:
            run.log([(step, {"loss": step * 7 % 101}) for step in range(first, first + 1500)])
        kept = [(point["step"], point["data"]["loss"]) for point in lab.client.metrics(run.id)]
        assert len(kept) < 1000
        check(run.curves(points=6)["data"][0], kept, 6)
