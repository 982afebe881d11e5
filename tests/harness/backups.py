"""Places to back up and restore, and ways to look at them and to hold them up."""

import os
import secrets
import subprocess
from contextlib import contextmanager

from harness import tuneryd
from harness.client import Client
from harness.servers import sql
from harness.waiting import until

# The janitor comes twice a second, and removes nothing until `age` makes it old.
BUSY_JANITOR = {"TUNERY_UPLOAD_IDLE_SECONDS": "1"}


class Place:
    """An empty database and a bucket that does not exist yet, or with `s3=None` a folder."""

    def __init__(self, folder, postgres, s3=None, **settings):
        self.folder, self.bucket = folder / secrets.token_hex(4), f"tunery-{secrets.token_hex(4)}"
        self.folder.mkdir()
        self.database_url, self._s3, self.objects = postgres.new_database(), s3, self.folder / "objects"
        self.settings = {
            "DATABASE_URL": self.database_url,
            "TUNERY_STORAGE_URL": f"s3://{self.bucket}/objects" if s3 else self.objects.as_uri(),
            **(s3.env if s3 else {}),
            **settings,
        }

    def admin(self, *arguments, **settings):
        return succeeds("admin", *arguments, **self.settings | settings)

    def refusal(self, *arguments, **settings):
        return fails(*arguments, **self.settings | settings)

    @contextmanager
    def serving(self, key=None, **settings):
        """A client. A restored service takes the original's `key`."""
        self.api, client = tuneryd.api_process(self.folder, ["serve"], **self.settings | settings)
        with self.api:
            yield Client(client.url, key or client.key)

    def sql(self, statement):
        return sql(self.database_url, statement)

    def stored(self):
        """The keys of what is in storage, with the drafts of a folder."""
        if self._s3:
            listing = self._s3.client.list_objects_v2(Bucket=self.bucket, Prefix="objects/projects/")
            return {item["Key"].removeprefix("objects/") for item in listing.get("Contents", [])}
        return {str(path.relative_to(self.objects)) for path in self.objects.glob("projects/*/*")}

    def age(self):
        """As if a month had passed."""
        self.sql("UPDATE blobs SET offered_at = offered_at - interval '30 days'")
        self.sql("UPDATE garbage SET due_at = due_at - interval '30 days'")

    def await_janitor(self):
        """Until it has made a whole round."""
        turn = int(self.sql("SELECT storage_turn FROM instance"))
        until(lambda: int(self.sql("SELECT storage_turn FROM instance")) >= turn + 2)

    @contextmanager
    def held_at(self, statement, *arguments):
        """Runs `tuneryd admin`, and keeps it at its first such statement for the length of the block."""
        self.sql(f"""
            CREATE SCHEMA gate; CREATE SEQUENCE gate.opened;
            CREATE FUNCTION gate.hold() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
                WHILE NOT (SELECT is_called FROM gate.opened) LOOP PERFORM pg_sleep(0.05); END LOOP;
            END $$;
            CREATE EVENT TRIGGER gate ON ddl_command_end WHEN TAG IN ('{statement}')
                EXECUTE FUNCTION gate.hold()""")
        held = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'"
        command = [os.environ["TUNERYD"], "admin", *map(str, arguments)]
        with subprocess.Popen(command, env=tuneryd.environment(**self.settings)) as process:
            try:
                until(lambda: self.sql(held) or process.poll() is not None)
                assert process.poll() is None
                yield process
            finally:
                self.sql("SELECT nextval('gate.opened')")
        locks = "SELECT 1 FROM pg_locks JOIN pg_database d ON d.oid = database WHERE locktype = 'advisory'"
        until(lambda: not self.sql(f"{locks} AND datname = current_database()"))


def succeeds(*arguments, **settings):
    result = tuneryd.run(*arguments, **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fails(*arguments, **settings):
    result = tuneryd.run(*arguments, **settings)
    assert result.returncode != 0, result.stdout
    return result.stderr


def table_digests(url):
    """Of every table that PostgreSQL knows, whether or not the backup does."""
    tables = sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'").split()
    digest = "SELECT '{0}', count(*), md5(string_agg(t::text, '' ORDER BY t::text)) FROM {0} t"
    lines = sql(url, " UNION ALL ".join(map(digest.format, tables))).splitlines()
    return dict(line.split("|", 1) for line in lines)


def keep(client, content):
    """A new file's id."""
    return client.upload(content, "kept.bin", purpose="user_data").id


def content(client, file_id):
    return client.openai.files.content(file_id).content


def answers(caller, routes):
    """Each route's JSON, or the bytes that it downloads, as text."""

    def answer(route):
        response = caller.request("GET", route)
        assert response.is_success, f"{route}: {response.text}"
        is_json = response.headers["content-type"].startswith("application/json")
        return response.json() if is_json else response.content.decode()

    return {route: answer(route) for route in routes}
