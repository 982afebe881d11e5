CREATE TABLE environments (
    id         text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    name       text NOT NULL,
    version    integer NOT NULL,
    -- Null once deleted. The row stays, so that a version never means two things.
    definition jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name, version)
);

CREATE TABLE environment_builds (
    environment_id text NOT NULL REFERENCES environments ON DELETE CASCADE,
    cluster_id     text NOT NULL REFERENCES clusters,
    status         text NOT NULL CHECK (status IN ('ready', 'failed')),
    job_id         text NOT NULL,
    log            text NOT NULL,
    finished_at    timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (environment_id, cluster_id)
);

CREATE TABLE jobs (
    id               text PRIMARY KEY,
    -- Each kind's ids have their own prefix. Without it they sort by age.
    arrival          text GENERATED ALWAYS AS (split_part(id, '-', 2)) STORED,
    project_id       text NOT NULL REFERENCES projects ON DELETE CASCADE,
    cluster_id       text NOT NULL REFERENCES clusters,
    -- The id of a key or of a session.
    api_key_id       text NOT NULL,
    user_id          text REFERENCES users,
    kind             text NOT NULL CHECK (kind IN ('fine_tune', 'command')),
    status           text NOT NULL CHECK (status IN
        ('validating_files', 'queued', 'running', 'paused', 'succeeded', 'failed', 'cancelled')),
    status_detail    text NOT NULL,
    -- A job that its budget paused keeps a waiting attempt, and goes on by itself.
    paused_by        text CHECK (paused_by IN ('pause', 'budget')),
    name             text,
    priority         smallint NOT NULL,
    experiment       text,
    metadata         jsonb,
    spec             jsonb NOT NULL,
    resources        jsonb NOT NULL,
    -- A dry run that is listed nowhere, and deleted soon after it ends.
    ephemeral        boolean GENERATED ALWAYS AS (spec @> '{"ephemeral": true}') STORED,
    preflight        jsonb,
    samples          jsonb NOT NULL DEFAULT '[]',
    error            jsonb,
    fine_tuned_model text,
    result_file_id   text REFERENCES files ON DELETE SET NULL,
    trained_tokens   bigint,
    -- The most trained tokens that it has reported, so that a repeated step counts once.
    counted_tokens   bigint NOT NULL DEFAULT 0,
    last_event       bigint NOT NULL DEFAULT 0,
    highest_step     bigint NOT NULL DEFAULT -1,
    -- How much of each kind its attempts have put in job_events, and the kinds of which it has said that some went.
    log_bytes        bigint NOT NULL DEFAULT 0,
    message_bytes    bigint NOT NULL DEFAULT 0,
    metrics_bytes    bigint NOT NULL DEFAULT 0,
    telemetry_bytes  bigint NOT NULL DEFAULT 0,
    cut_kinds        text[] NOT NULL DEFAULT '{}',
    -- Interruptions since the last new checkpoint.
    setbacks         integer NOT NULL DEFAULT 0,
    memory_level     integer NOT NULL DEFAULT 0,
    idempotency_key  text,
    request_sha256   text NOT NULL,
    from_retry       boolean NOT NULL,
    created_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    finished_at      timestamptz,
    CHECK ((finished_at IS NOT NULL) = (status IN ('succeeded', 'failed', 'cancelled'))),
    CHECK ((paused_by IS NOT NULL) = (status = 'paused')),
    UNIQUE (project_id, idempotency_key)
-- Each delivery updates a running job's row. With room on its page, that touches none of the indexes.
) WITH (fillfactor = 70);
CREATE INDEX ON jobs (api_key_id, request_sha256);
CREATE INDEX ON jobs (finished_at) WHERE ephemeral;
CREATE INDEX ON jobs (result_file_id) WHERE result_file_id IS NOT NULL;
-- For lists of jobs. Each ends with the other filters' columns, so that any mix of filters is settled within the index.
CREATE INDEX ON jobs (project_id, arrival, status, experiment, user_id, cluster_id, kind);
CREATE INDEX ON jobs (project_id, status, arrival, experiment, user_id, cluster_id, kind);
CREATE INDEX ON jobs (project_id, cluster_id, arrival, status, experiment, user_id, kind);
CREATE INDEX ON jobs (project_id, experiment, arrival, status, user_id, cluster_id, kind) WHERE experiment IS NOT NULL;
CREATE INDEX ON jobs (project_id, user_id, arrival, status, experiment, cluster_id, kind) WHERE user_id IS NOT NULL;
CREATE INDEX ON jobs (project_id, kind, arrival, status, experiment, user_id, cluster_id);
CREATE INDEX ON jobs USING gin (metadata jsonb_path_ops) WITH (fastupdate = off) WHERE metadata IS NOT NULL;

-- What a live job reads. The rows go when it ends, and only then can its files be deleted.
CREATE TABLE job_inputs (
    job_id        text NOT NULL REFERENCES jobs ON DELETE CASCADE,
    name          text NOT NULL,
    file_id       text CONSTRAINT file_is_in_use REFERENCES files,
    blob_id       bigint REFERENCES blobs,
    -- The job whose output it still waits for.
    source_job_id text CONSTRAINT job_is_awaited REFERENCES jobs,
    PRIMARY KEY (job_id, name)
);
CREATE INDEX ON job_inputs (source_job_id) WHERE source_job_id IS NOT NULL;
CREATE INDEX ON job_inputs (file_id);
CREATE INDEX ON job_inputs (blob_id);

-- Everything that a job says. Entries are numbered under the job's row lock, so they become visible in
-- order, and neither paging nor a stream misses any.
CREATE TABLE job_events (
    job_id     text NOT NULL,
    number     bigint NOT NULL,
    kind       text NOT NULL CHECK (kind IN ('message', 'metrics', 'rewind', 'log', 'telemetry')),
    created_at timestamptz NOT NULL,
    level      text NOT NULL,
    attempt    integer,
    node       integer,
    step       bigint,
    text       text,
    -- Not jsonb, whose numbers cost more to convert than the row does to store.
    data       json,
    -- Its data has a validation loss.
    validates  boolean NOT NULL DEFAULT false,
    -- This step was reported before, by an attempt that was interrupted.
    repeated   boolean NOT NULL DEFAULT false,
    -- The job went back to a checkpoint before this step.
    undone     boolean NOT NULL DEFAULT false,
    PRIMARY KEY (job_id, number)
);
CREATE INDEX ON job_events (job_id, kind, number) WHERE kind IN ('message', 'log', 'telemetry');
CREATE INDEX ON job_events (job_id, number) WHERE validates;

-- In place of a foreign key, which would look the job up for each entry. Numbering them has just found it.
CREATE FUNCTION delete_job_events() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM job_events WHERE job_id = OLD.id;
    RETURN NULL;
END $$;

CREATE TRIGGER cascade_to_events AFTER DELETE ON jobs FOR EACH ROW EXECUTE FUNCTION delete_job_events();

-- The extremes and means of each curve within `span` entries of job_events, from the number `start` on.
CREATE TABLE curve_summaries (
    job_id text NOT NULL REFERENCES jobs ON DELETE CASCADE,
    span   bigint NOT NULL,
    start  bigint NOT NULL,
    kind   text NOT NULL CHECK (kind IN ('metrics', 'telemetry')),
    curves json NOT NULL,
    PRIMARY KEY (job_id, span, start, kind)
);

-- A checkpoint is on the cluster that wrote it, or in object storage, or both.
CREATE TABLE checkpoints (
    id         text PRIMARY KEY,
    job_id     text NOT NULL REFERENCES jobs ON DELETE CASCADE,
    step       bigint NOT NULL,
    manifest   jsonb NOT NULL,
    cluster_id text REFERENCES clusters,
    attempt_id text,
    stored     boolean NOT NULL DEFAULT false,
    pinned     boolean NOT NULL DEFAULT false,
    -- Its place in its job's line for object storage.
    store_rank integer,
    uploading  boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now(),
    CHECK (stored OR cluster_id IS NOT NULL),
    CHECK (cluster_id IS NULL OR attempt_id IS NOT NULL),
    UNIQUE (job_id, step)
);
CREATE INDEX ON checkpoints (cluster_id) WHERE cluster_id IS NOT NULL;

CREATE TABLE checkpoint_files (
    checkpoint_id text NOT NULL REFERENCES checkpoints ON DELETE CASCADE,
    path          text NOT NULL,
    blob_id       bigint NOT NULL REFERENCES blobs,
    PRIMARY KEY (checkpoint_id, path)
);
CREATE INDEX ON checkpoint_files (blob_id);

CREATE TABLE artifacts (
    job_id  text NOT NULL REFERENCES jobs ON DELETE CASCADE,
    path    text NOT NULL,
    blob_id bigint NOT NULL REFERENCES blobs,
    PRIMARY KEY (job_id, path)
);
CREATE INDEX ON artifacts (blob_id);
