"""/v1/usage, on time that the tests write into finished attempts, and on tokens that were really trained."""

import csv
import io
from datetime import UTC, datetime, timedelta

import pytest

from harness import accounting, lessons, tuneryd
from harness.servers import sql
from harness.waiting import until

JANUARY = {"start_date": "2024-01-01", "end_date": "2024-01-31"}


@pytest.fixture(scope="module")
def books(tmp_path_factory, postgres, s3):
    with tuneryd.apart(
        tmp_path_factory.mktemp("books"), postgres, s3, TUNERY_BLOB_GRACE_SECONDS="2"
    ) as service:
        service.admin("add-cluster", "annex")
        yield service


def used(service, client, gpus, start, end, user=None, cluster="hpc"):
    """Leaves the record of a job that held these GPUs for this time, and has been deleted."""
    sql(
        service.database_url,
        f"""INSERT INTO attempts (id, project_id, cluster_id, user_id, number, kind, state, priority,
                not_before, resources, gpus, outcome, started_at, released_at, ended_at)
            SELECT gen_random_uuid(), '{accounting.project_id(client)}', id,
                (SELECT id FROM users WHERE email = $${user}$$), 1, 'run', 'ended', 1, now(), '{{}}', {gpus},
                'completed', '{start}Z', '{end}Z', now()
            FROM clusters WHERE name = '{cluster}'""",
    )


def add_user(service, email):
    values = f"gen_random_uuid(), $${email}$$, true"
    sql(service.database_url, f"INSERT INTO users (id, email, email_verified) VALUES ({values})")
    return email


def hours(client, *names, **filters):
    rows = client.every("/v1/usage", group_by=",".join(names), limit=2, **JANUARY | filters)
    return {tuple(row[name] for name in names): pytest.approx(row["gpu_hours"]) for row in rows}


def test_gpu_time_is_split_at_midnight_and_summed_every_way(books):
    admin, ours, theirs = books.client, books.client.in_new_project("viewer"), books.client.in_new_project()
    ada = add_user(books, "ada@example.org")
    used(books, ours, 2, "2023-12-31 23:00", "2024-01-02 01:30", ada)
    used(books, ours, 8, "2024-01-02 23:45", "2024-01-03 00:00", cluster="annex")
    used(books, theirs, 1, "2024-01-02 10:00", "2024-01-02 11:00", ada)

    assert hours(ours, "day") == {("2024-01-01",): 48, ("2024-01-02",): 5}
    assert hours(ours, start_date="2023-12-31", end_date="2023-12-31") == {(): 2}
    assert hours(ours, "user", "cluster") == {(ada, "hpc"): 51, (None, "annex"): 2}
    assert hours(ours, cluster="annex") == {(): 2}
    assert hours(ours, project=accounting.project_id(theirs)) == {}
    ids = accounting.project_id(ours), accounting.project_id(theirs)
    rows = admin.every("/v1/usage", group_by="project", user=ada, limit=1, **JANUARY)
    assert [(row["project_id"], round(row["gpu_hours"], 6)) for row in rows] == [(ids[0], 51), (ids[1], 1)]


def test_a_price_holds_from_the_day_on_which_it_is_set(books):
    admin, client = books.client, books.client.in_new_project()
    today = datetime.now(UTC).date()
    before, after = today - timedelta(3), today + timedelta(3)
    for day in before, after:
        used(books, client, 4, f"{day} 01:00", f"{day} 02:00", cluster="annex")

    def cost(start=before, end=after):
        return accounting.total(client, start_date=str(start), end_date=str(end))["cost"]

    assert cost() is None
    assert admin.post("/v1/clusters/annex", price_per_gpu_hour=2.5)["price_per_gpu_hour"] == 2.5
    assert (cost(), cost(end=before)) == (pytest.approx(10), None)
    admin.refusal(400, "POST", "/v1/clusters/annex", json={"price_per_gpu_hour": -1})
    assert admin.post("/v1/clusters/annex", price_per_gpu_hour=None)["price_per_gpu_hour"] is None


def test_csv_has_the_same_figures_and_no_formulas(books):
    client = books.client.in_new_project()
    shown = {"=1+1@a.org": "'=1+1@a.org", "-2@a.org": "'-2@a.org", "a;+b@a.org": "a;'+b@a.org"}
    shown |= {name: name for name in ['a,"b"@a.org', "a-b+c@a.org"]}
    for email in shown:
        used(books, client, 3, "2024-01-05 00:00", "2024-01-05 00:30", add_user(books, email))
    query = {"group_by": "day,user", **JANUARY}
    response = client.http.get("/v1/usage", params={"format": "csv", "limit": 1, **query})
    assert response.headers["content-type"].startswith("text/csv")
    rows, listed = list(csv.DictReader(io.StringIO(response.text))), client.every("/v1/usage", **query)
    assert [row["user"] for row in rows] == [shown[row["user"]] for row in listed] and len(rows) == len(shown)
    assert list(rows[0]) == list(listed[0])[2:]
    assert {(row["day"], round(float(row["gpu_hours"]), 6), row["cost"]) for row in rows} == {
        ("2024-01-05", 1.5, "")
    }


def test_stored_bytes_are_a_level_that_holds_until_it_changes(books):
    client = books.client.in_new_project()
    project = accounting.project_id(client)
    files = [client.upload(content, purpose="user_data") for content in (b"a" * 100, b"a" * 100, b"b" * 20)]
    assert accounting.stored(client) == 120
    levels = f"SELECT bytes FROM storage_levels WHERE project_id = '{project}' ORDER BY day DESC LIMIT 1"
    until(lambda: sql(books.database_url, levels) == "120")
    client.openai.files.delete(files[2].id)
    assert accounting.stored(client) == 100

    past = f"('{project}', '2023-06-01', 7), ('{project}', '2024-01-30', 9)"
    sql(books.database_url, f"INSERT INTO storage_levels VALUES {past}")
    assert [row["stored_bytes"] for row in client.every("/v1/usage", **JANUARY)] == [7] * 29 + [9] * 2
    assert accounting.total(client, **JANUARY)["stored_bytes"] == 9


@pytest.mark.parametrize(
    "query",
    [{"group_by": "week"}, {"end_date": "today"}, {"start_date": "1970-01-01"}, {"start_date": "9999-01-01"}],
)
def test_a_bad_query_names_its_parameter(books, query):
    assert [books.client.refusal(400, "GET", "/v1/usage", params=query)["param"]] == list(query)


def test_trained_tokens_outlive_their_job_and_model(client):
    job = client.wait(lessons.start(client, {"max_steps": 3}))
    client.http.delete(f"/v1/models/{job['fine_tuned_model']}").raise_for_status()
    until(lambda: client.http.delete(f"/v1/jobs/{job['id']}").is_success)
    since = str(datetime.now(UTC).date() - timedelta(1))
    assert (
        accounting.total(client, cluster="local", start_date=since)["trained_tokens"]
        == job["trained_tokens"]
        > 0
    )
