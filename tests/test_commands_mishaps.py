"""What a command, or the site, does to the files around it costs neither its work nor another job's."""

import pytest

from harness import commands, profiles, tuneryd
from harness.commands import artifact
from harness.lessons import TINY


@pytest.fixture
def admin(up):
    return up.client


@pytest.fixture(scope="module")
def hasty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hasty")
    profile = {"capacity": {"min_run_seconds": 1}, "checkpoints": {"command_grace_seconds": 1}}
    (path := folder / "local.toml").write_text(profiles.toml(profile))
    with tuneryd.standalone(folder, "--local-profile", path, TUNERY_BLOB_GRACE_SECONDS="0") as up:
        yield up.client


def test_outputs_that_take_longer_to_upload_than_unused_bytes_are_kept_all_arrive(hasty):
    job_id = hasty.wait(
        commands.start(hasty, "for n in {1..400}; do echo $n > outputs/$n; done"), timeout=90
    )["id"]
    assert [artifact(hasty, job_id, f"outputs/{n}") for n in (1, 400)] == ["1\n", "400\n"]


def test_a_command_that_reports_no_step_gives_way_to_an_urgent_one(hasty):
    low = commands.start(hasty, "sleep 1000", compute={"priority": "low"})
    hasty.wait(low, "running")
    hasty.wait(commands.start(hasty, "true", compute={"priority": "urgent"}), timeout=90)
    hasty.post(f"/v1/jobs/{low}/cancel")
    assert hasty.runs(low)[0]["cause"] == "priority"


def test_saving_into_a_model_input_leaves_the_cached_model_alone(admin):
    inputs = {"base": {"model": TINY}}
    commands.run(admin, "cd ${{inputs.base}} && touch adapter_config.json", inputs=inputs)
    job_id = commands.run(admin, "cd ${{inputs.base}} && stat -L -c '%n %A' *", inputs=inputs)
    assert "config.json -r-" in admin.log(job_id)
    assert "adapter_config.json" not in admin.log(job_id)


def test_rubbish_in_the_run_folder_does_not_keep_outputs_from_being_collected(admin):
    line = """
        echo kept > outputs/result; echo rubbish > ../exit/mine.json
        name=$(printf %0200d 0); for _ in {1..25}; do mkdir $name; cd $name; done
    """
    job_id = admin.wait(commands.start(admin, line), timeout=90)["id"]
    assert artifact(admin, job_id, "outputs/result") == "kept\n"


def test_outputs_outlast_a_purge_that_took_only_cached_files(admin, hub, tiny_files):
    hub.publish(name := "tunery-tests/purged-under-a-command", tiny_files)
    line = """
        if [ -e outputs/begun ]; then exit; fi
        touch outputs/begun
        rm "$(python -c 'import json; print(*json.load(open("../staged.json"))["model_dirs"])')/config.json"
        exit 1
    """
    job_id = admin.wait(commands.start(admin, line, inputs={"base": {"model": name}}), timeout=90)["id"]
    assert [run["cause"] for run in admin.runs(job_id)] == ["purged", None]


def test_an_input_may_be_called_code_and_what_is_unpacked_is_not_old(admin):
    first = commands.start(admin, "echo 1 > outputs/n")
    line = "cp ${{inputs.code}}/n outputs/; find . -type f -mtime +1 > outputs/old"
    job_id = commands.run(admin, line, {"from-1970": ""}, inputs={"code": {"job": first}})
    assert [artifact(admin, job_id, f"outputs/{name}") for name in ("n", "old")] == ["1\n", ""]
