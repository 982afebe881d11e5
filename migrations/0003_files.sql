-- Everything in object storage is a blob, stored once per project. The foreign keys that point here
-- are what keeps the janitor from removing it.
CREATE TABLE blobs (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    -- All else goes with a project's row. Its blobs are removed after that, and their objects made garbage.
    project_id text NOT NULL REFERENCES projects DEFERRABLE,
    sha256     text NOT NULL,
    bytes      bigint NOT NULL,
    object_key text NOT NULL,
    offered_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, sha256)
);
CREATE INDEX ON blobs (object_key);

-- Objects to remove. One that is being written is listed here too, until the row that owns it commits.
CREATE TABLE garbage (
    object_key   text PRIMARY KEY,
    multipart_id text,
    -- Its write may have been cut off, leaving parts that are no object.
    unfinished   boolean NOT NULL DEFAULT false,
    due_at       timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE files (
    id              text PRIMARY KEY,
    project_id      text NOT NULL REFERENCES projects ON DELETE CASCADE,
    filename        text NOT NULL,
    purpose         text NOT NULL,
    status          text NOT NULL CHECK (status IN ('uploaded', 'processed', 'error')),
    status_details  text,
    bytes           bigint NOT NULL,
    -- Where the bytes come from, for a file that was not sent in one request.
    origin          jsonb,
    blob_id         bigint REFERENCES blobs,
    mapping         jsonb,
    report          jsonb,
    records_blob_id bigint REFERENCES blobs,
    -- The records' pictures, as one tar archive.
    images_blob_id  bigint REFERENCES blobs,
    -- The byte offset of every thousandth canonical record.
    record_offsets  bigint[],
    created_at      timestamptz NOT NULL DEFAULT now(),
    expires_at      timestamptz,
    CHECK (blob_id IS NOT NULL OR (origin IS NOT NULL AND status <> 'processed'))
);
CREATE INDEX ON files (project_id, id);
CREATE INDEX ON files (blob_id);
CREATE INDEX ON files (records_blob_id);
CREATE INDEX ON files (images_blob_id) WHERE images_blob_id IS NOT NULL;
CREATE INDEX ON files (expires_at) WHERE expires_at IS NOT NULL;

CREATE TABLE uploads (
    id                 text PRIMARY KEY,
    project_id         text NOT NULL REFERENCES projects ON DELETE CASCADE,
    filename           text NOT NULL,
    purpose            text NOT NULL,
    bytes              bigint NOT NULL,
    status             text NOT NULL CHECK (status IN ('pending', 'completed', 'cancelled', 'expired')),
    -- Set while a client may send parts straight to S3, and until their object has become a blob.
    object_key         text,
    multipart_id       text,
    part_bytes         bigint,
    file_id            text REFERENCES files ON DELETE SET NULL,
    file_expires_after integer,
    created_at         timestamptz NOT NULL DEFAULT now(),
    expires_at         timestamptz NOT NULL
);
CREATE INDEX ON uploads (file_id);

CREATE TABLE upload_parts (
    id         text PRIMARY KEY,
    upload_id  text NOT NULL REFERENCES uploads ON DELETE CASCADE,
    object_key text NOT NULL,
    bytes      bigint NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON upload_parts (upload_id);

-- Every object that is needed: what a backup copies, and what is never removed.
CREATE VIEW object_uses AS
SELECT object_key, bytes, sha256 FROM blobs
UNION ALL SELECT part.object_key, part.bytes, NULL FROM uploads u, LATERAL (
        SELECT object_key, bytes FROM upload_parts WHERE upload_id = u.id
        UNION ALL SELECT u.object_key, u.bytes WHERE u.object_key IS NOT NULL AND u.multipart_id IS NULL) part
    WHERE u.status = 'pending' OR EXISTS (SELECT FROM files WHERE id = u.file_id AND status = 'uploaded' AND blob_id IS NULL);

-- The service's own background work, queued in the transaction that calls for it.
CREATE TABLE chores (
    kind       text NOT NULL,
    subject_id text NOT NULL,
    due_at     timestamptz NOT NULL DEFAULT now(),
    -- Claims that were never given back: the process died with this chore in hand.
    crashes    integer NOT NULL DEFAULT 0,
    failures   integer NOT NULL DEFAULT 0,
    PRIMARY KEY (kind, subject_id)
);
CREATE INDEX ON chores (kind, due_at);

CREATE TABLE workspaces (
    id         text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    name       text NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name)
);

-- Workspaces' files are many and small, so those that are sent together share one blob, a pack.
CREATE TABLE packed_contents (
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    sha256     text NOT NULL,
    bytes      bigint NOT NULL,
    blob_id    bigint NOT NULL REFERENCES blobs ON DELETE CASCADE,
    start      bigint NOT NULL,
    PRIMARY KEY (project_id, sha256)
);
CREATE INDEX ON packed_contents (blob_id);

CREATE TABLE snapshots (
    id           text PRIMARY KEY,
    workspace_id text NOT NULL REFERENCES workspaces ON DELETE CASCADE,
    -- Of its list of files, wherever those are packed.
    digest       text NOT NULL,
    manifest     text NOT NULL,
    file_count   bigint NOT NULL,
    bytes        bigint NOT NULL,
    created_at   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON snapshots (workspace_id, id);

-- A snapshot's manifest and packs.
CREATE TABLE snapshot_blobs (
    snapshot_id text NOT NULL REFERENCES snapshots ON DELETE CASCADE,
    blob_id     bigint NOT NULL REFERENCES blobs,
    PRIMARY KEY (snapshot_id, blob_id)
);
CREATE INDEX ON snapshot_blobs (blob_id);
