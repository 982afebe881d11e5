"""The portal's datasets: adding one, reading its report and records, and mapping it."""

import hashlib
import io
import random
import re
import threading

import pytest
from PIL import Image
from playwright.sync_api import expect

from harness.browser import audit, tolerate
from harness.client import jsonl
from harness.materials import zipped
from harness.people import Team
from harness.waiting import until

HOSTILE = '<img src=x onerror="alert(1)"><script>alert(2)</script>'
UNCLEAR = "Frage,Notiz,Antwort\n" + "".join(f"What is {n} and {n}?,sum,It is {2 * n}.\n" for n in range(30))
DATASET_PAGE = re.compile(r"/datasets/file-\w+$")
PARTS = re.compile(r"/v1/uploads/\w+/parts")


@pytest.fixture
def member(up):
    return Team(up.client).add("member")


def given(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def choose(page, *files):
    page.get_by_label("Choose files").set_input_files(files)


def select(page, name):
    return page.get_by_role("combobox", name=name, exact=True)


def shown_file(page):
    """The dataset whose page has come, once it can be tuned."""
    expect(page.get_by_role("link", name="Fine-tune", exact=True)).to_be_visible()
    return page.url.rpartition("/")[2]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def test_a_newcomer_takes_the_sample_downloads_it_and_deletes_it(browse, member):
    page = browse(member, "/datasets")
    audit(page, "datasets-empty")
    page.get_by_role("button", name="Use a sample dataset").click()
    file_id = shown_file(page)
    expect(page.get_by_text("The capital of Veloria is Brindlemoor.")).to_be_visible()
    tune = page.get_by_role("link", name="Fine-tune", exact=True)
    expect(tune).to_have_attribute("href", f"/jobs/new?file={file_id}")

    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "facts.jsonl"
    assert download.value.path().read_bytes() == member.http.get(f"/v1/files/{file_id}/content").content

    page.get_by_role("button", name="Delete").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(page.get_by_text("No datasets yet")).to_be_visible()


def test_a_csv_is_mapped_and_mapped_again(browse, member):
    page = browse(member, "/datasets")
    tolerate(page, 400)
    choose(page, given("sums.csv", UNCLEAR.encode()))
    expect(page.get_by_role("heading", name="This file needs a mapping")).to_be_visible()
    select(page, "Prompt").select_option("Frage")
    expect(page.locator("mapping-form").get_by_text("What is 0 and 0?")).to_be_visible()
    select(page, "Completion").select_option("Antwort")
    audit(page, "dataset-question")

    page.get_by_text("File settings").click()
    page.get_by_label("Encoding").fill("morse")
    page.get_by_role("button", name="Read with this mapping").click()
    expect(page.get_by_label("Encoding")).to_have_attribute("aria-invalid", "true")
    page.get_by_label("Encoding").fill("")
    page.get_by_role("button", name="Read with this mapping").click()
    first = shown_file(page)
    assert member.records(first)[1] == {"prompt": "What is 1 and 1?", "completion": "It is 2."}
    assert [file["id"] for file in member.every("/v1/files")] == [first]

    page.get_by_role("link", name="Mapping").click()
    select(page, "Layout").select_option("alpaca")
    expect(select(page, "Output")).to_have_value("Antwort")
    select(page, "Instruction").select_option(label="A path, a join or a test…")
    page.get_by_label("Instruction, as a path").fill("Notiz + Frage")
    audit(page, "dataset-mapping")
    page.get_by_role("button", name="Read with this mapping").click()
    page.wait_for_url(DATASET_PAGE)
    said = [message["content"] for message in member.records(shown_file(page))[1]["messages"]]
    assert said == ["sum\n\nWhat is 1 and 1?", "It is 2."]
    assert len(member.every("/v1/files")) == 2


def test_suggestions_fill_the_form_and_a_model_must_be_adapted(browse, member):
    rated = member.upload(b"prompt,response,rating\nSky?,Green,5\nSea?,Pink,1\n", "rated.csv")
    page = browse(member, f"/datasets/{rated.id}")
    submit = page.get_by_role("button", name="Read with this mapping")
    test = page.get_by_label("Desirable, as a path")
    expect(test).to_have_value("rating >= LOWEST")
    submit.click()
    expect(page.get_by_role("alert")).to_have_text("Replace the words in capitals.")
    test.fill("rating >= 4")
    submit.click()
    assert member.records(shown_file(page)) == [{"prompt": "Sky?", "completion": "Green"}]

    lists = member.upload(b'{"old": [{"text": "A"}], "new": [{"text": "B"}]}', "lists.json")
    page.goto(f"/datasets/{lists.id}")
    page.get_by_role("button", name=re.compile("Records: .new")).click()
    submit.click()
    assert member.records(shown_file(page)) == [{"text": "B"}]


def test_a_large_upload_outlasts_a_dropped_connection(browse, member, tmp_path):
    # A header that no reader takes, so that the test does not wait for 18 MB to be parsed.
    content = b"%PDF-1.7\n" + random.Random(0).randbytes(18 << 20)
    (large := tmp_path / "large.pdf").write_bytes(content)
    page = browse(member, "/datasets")
    tolerate(page, "net::ERR_", 401)
    # The first part arrives; the others do not, until the route is taken away.
    passing = iter([True])
    page.route(PARTS, lambda route: route.continue_() if next(passing, False) else route.abort())
    choose(page, large)
    bar = page.get_by_role("progressbar")
    until(lambda: bar.evaluate("bar => bar.value > 0 && bar.position < 1"))
    expect(page.get_by_text("The connection dropped.")).to_be_visible()
    audit(page, "datasets-uploading")

    with page.expect_event("dialog") as warning:
        page.once("dialog", lambda dialog: dialog.dismiss())
        page.get_by_role("link", name="Jobs").click(no_wait_after=True)
    assert warning.value.type == "beforeunload"

    # The session's token has run out meanwhile.
    expired = {"error": {"code": "token_expired", "message": "Expired."}}
    with page.expect_response("**/v1/auth/refresh"):
        page.route(PARTS, lambda route: route.fulfill(status=401, json=expired), times=1)
    page.unroute(PARTS)
    expect(page.get_by_role("heading", name="This file cannot be trained on")).to_be_visible()
    assert [file["sha256"] for file in member.every("/v1/files")] == [hashlib.sha256(content).hexdigest()]
    audit(page, "dataset-unusable")


def test_of_several_dropped_files_one_is_cancelled_and_one_refused(browse, member):
    page = browse(member, "/datasets")
    held = []
    page.route(PARTS, lambda route: route.continue_() if held else held.append(route))
    with page.expect_request(PARTS) as sending:
        page.evaluate(
            """(name) => {
                const dataTransfer = new DataTransfer();
                for (const file of [["slow.txt", "Words."], ["empty.txt", ""], [name, "More words."]]) {
                    dataTransfer.items.add(new File([file[1]], file[0]));
                }
                document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
            }""",
            HOSTILE,
        )
    until(lambda: page.evaluate("true") and held)
    page.get_by_role("button", name="Cancel: slow.txt").click()
    expect(page.get_by_text("The file is empty.")).to_be_visible()
    expect(page.locator("#datasets").get_by_role("link", name=HOSTILE)).to_be_visible()
    expect(page.locator("#uploads li")).to_have_count(2)
    assert member.get(re.search(r"/v1/uploads/\w+", sending.value.url)[0])["status"] == "cancelled"
    assert [file["filename"] for file in member.every("/v1/files")] == [HOSTILE]


def test_an_import_is_refused_beside_its_field_or_watched_until_it_is_read(browse, member, hub):
    commit = hub.publish("lab/portal", {"train.csv": UNCLEAR.encode()}, kind="datasets")
    hub.pages[f"/datasets/lab/portal/resolve/{commit}/train.csv"].gate = arrival = threading.Event()
    page = browse(member, "/datasets")
    tolerate(page, 400)
    page.get_by_role("button", name="Import from a URL").click()
    page.get_by_label("Address").fill(f"{hub.url}/train.csv")
    page.get_by_role("button", name="Import", exact=True).click()
    expect(page.get_by_label("Address")).to_have_attribute("aria-invalid", "true")
    page.get_by_role("button", name="Cancel").click()

    page.get_by_role("button", name="Import from Hugging Face").click()
    page.get_by_role("textbox", name="Dataset").fill("lab/portal")
    try:
        page.get_by_role("button", name="Import", exact=True).click()
        expect(page.get_by_text("Fetching the file…")).to_be_visible()
        audit(page, "dataset-reading")
    finally:
        arrival.set()
    expect(select(page, "Prompt")).to_be_visible()


def test_records_of_every_kind_show_as_text_and_fit_the_page(browse, member):
    call = {"id": "1", "type": "function", "function": {"name": "stock", "arguments": '{"sku": "A1"}'}}
    chats = [
        {
            "messages": [
                turn("system", "Be brief."),
                turn("user", HOSTILE),
                turn("assistant", None, tool_calls=[call]),
                turn("tool", "7", tool_call_id="1"),
                turn("assistant", "Seven."),
            ],
            "tools": [{"type": "function", "function": {"name": "stock"}}],
        },
        {"messages": [turn("user", "ما هي عاصمة فيلوريا؟"), turn("assistant", "x" * 300_000)]},
        {"messages": [turn(HOSTILE, "Hi"), turn("assistant", "Hello")]},
    ]
    page = browse(member, f"/datasets/{member.upload(chats, 'محادثة ' + HOSTILE + 'n' * 300).id}")
    expect(page.locator(".turn").get_by_text(HOSTILE)).to_be_visible()
    expect(page.get_by_text('stock({"sku": "A1"})')).to_be_visible()
    expect(page.locator(".problems li", has_text="Line 3")).to_contain_text(HOSTILE)
    audit(page, "dataset-chat")
    page.get_by_role("link", name="Show all of record 2").click()
    expect(page.get_by_text("too long for a page")).to_be_visible()

    pairs = [{"prompt": "Greet me.", "chosen": "Hello!", "rejected": "No."}]
    page.goto(f"/datasets/{member.upload(pairs, 'pairs.jsonl').id}?tab=records")
    expect(page.locator(".chosen")).to_contain_text("Hello!")
    expect(page.locator(".rejected")).to_contain_text("No.")
    audit(page, "dataset-pairs")

    labelled = [{"text": f"Ticket {n}: where is my card?", "label": f"topic {n * n % 37}"} for n in range(60)]
    labelled[0]["label"] = "W" * 200
    page.goto(f"/datasets/{member.upload(labelled, 'tickets.jsonl').id}")
    audit(page, "dataset-labels")

    names = [f"{n}{HOSTILE}{'c' * 100}" for n in range(55)]
    wide = member.upload([dict.fromkeys(names, "שלום " * 100)] * 2, "wide.jsonl")
    page.goto(f"/datasets/{wide.id}")
    expect(select(page, "Prompt").locator("option")).to_have_count(len(names) + 2)
    audit(page, "dataset-wide")
    page.goto("/datasets")
    audit(page, "datasets")


def test_pictures_show_in_a_grid(browse, member):
    files = {}
    for n in range(8):
        Image.new("RGB", (40 + 8 * n, 64), (30 * n, 120, 200)).save(picture := io.BytesIO(), "PNG")
        files[f"{['cat', 'dog'][n % 2]}/{n}.png"] = picture.getvalue() + HOSTILE.encode()
    Image.new("RGB", (8, 8)).save(unshown := io.BytesIO(), "TIFF")
    files["dog/scan.tif"] = unshown.getvalue()
    page = browse(member, f"/datasets/{member.upload(zipped(files), 'pets.zip').id}?tab=records")
    widths = "pictures => pictures.map((picture) => picture.naturalWidth).sort((a, b) => a - b)"
    until(lambda: page.locator(".pictures img").evaluate_all(widths) == [0, *range(40, 104, 8)])
    audit(page, "dataset-pictures")


def test_records_and_the_list_are_paged(client):
    file = client.upload(jsonl({"text": f"Verse {n}."} for n in range(1, 1031)), "Verses & more.jsonl")

    def verses(query):
        page = client.http.get(f"/datasets/{file.id}?tab=records{query}").text
        links = dict(re.findall(r'rel="(\w+)" href="[^"]*from=(\d+)"', page))
        return [int(n) for n in re.findall(r"Verse (\d+)\.", page)], links

    assert verses("") == verses("&from=0") == (list(range(1, 25)), {"next": "25"})
    assert verses("&from=990") == (list(range(990, 1014)), {"prev": "966", "next": "1014"})
    assert verses("&from=99999") == ([1030], {"prev": "1006"})

    other, stored = client.upload(b"Other words.", "other.txt"), client.upload(b"x", "x.bin", "user_data")
    for query, listed in [
        ({}, [other.id, file.id]),
        ({"name": "verses &"}, [file.id]),
        ({"name": "%"}, []),
        ({"after": other.id}, [file.id]),
    ]:
        assert re.findall(r'<tr id="(file-\w+)"', client.http.get("/datasets", params=query).text) == listed
    assert "stored without being read" in client.http.get(f"/datasets/{stored.id}").text


def test_a_page_stays_small_whatever_the_file_holds(client):
    names = [f"c{n}" for n in range(3000)]
    wide = client.upload(f"{','.join(names)}\n".encode() * 2, "wide.csv")
    assert "cannot be trained on" in client.http.get(f"/datasets/{wide.id}").text

    keys = client.upload([dict.fromkeys(names, "word " * 100)])
    huge = client.upload([{"text": "x" * 1_000_000}, {"text": "line\n" * 1000}])
    pages = [client.http.get(f"/datasets/{path}").text for path in (keys.id, f"{huge.id}?tab=records")]
    assert pages[0].count("data-column=") == 500 and pages[1].count("line\n") == 19
    assert max(map(len, pages)) < 150_000


def test_a_viewer_reads_without_controls_and_an_outsider_reads_nothing(up):
    team = Team(up.client)
    member, viewer = team.add("member"), team.add("viewer")
    asking, ready = member.upload(UNCLEAR.encode(), "sums.csv"), member.upload(b"Some words.", "words.txt")
    controls = {
        "/datasets": ["Choose files", "/v1/files/imports"],
        f"/datasets/{asking.id}": ["Read with this mapping", "DELETE /v1"],
        f"/datasets/{ready.id}?tab=mapping": ["Read with this mapping", "/jobs/new?file="],
    }
    for path, marks in controls.items():
        shown, seen = member.http.get(path).text, viewer.http.get(path)
        assert seen.status_code == 200
        assert [(mark in shown, mark in seen.text) for mark in marks] == [(True, False)] * 2
    assert "What is 0 and 0?" in viewer.http.get(f"/datasets/{asking.id}").text
    assert up.client.in_new_project().http.get(f"/datasets/{ready.id}").status_code == 404
