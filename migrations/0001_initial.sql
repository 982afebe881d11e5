-- For PostgreSQL 15 and later, with no extensions. Ids are made by the service and sort by age.

CREATE TABLE projects (
    id                  text PRIMARY KEY,
    name                text NOT NULL CONSTRAINT project_name_is_unique UNIQUE,
    max_priority        smallint NOT NULL DEFAULT 3,
    max_gpus            integer,
    gpu_hours_per_month double precision,
    created_at          timestamptz NOT NULL DEFAULT now()
);

CREATE TABLE api_keys (
    id             text PRIMARY KEY,
    project_id     text NOT NULL REFERENCES projects ON DELETE CASCADE,
    name           text NOT NULL,
    role           text NOT NULL CHECK (role IN ('viewer', 'member', 'owner')),
    instance_admin boolean NOT NULL,
    sha256         text NOT NULL UNIQUE,
    hint           text NOT NULL,
    created_at     timestamptz NOT NULL DEFAULT now(),
    revoked_at     timestamptz
);
CREATE INDEX ON api_keys (project_id, id);

CREATE TABLE secrets (
    id         text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    name       text NOT NULL,
    sealed     bytea NOT NULL, -- nonce, then AES-256-GCM ciphertext
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name)
);

CREATE TABLE clusters (
    id           text PRIMARY KEY,
    name         text NOT NULL CONSTRAINT cluster_name_is_unique UNIQUE,
    token_sha256 text NOT NULL UNIQUE,
    -- Run by `tuneryd up`, and open to every project.
    embedded     boolean NOT NULL,
    is_default   boolean NOT NULL DEFAULT false,
    own_code     boolean NOT NULL DEFAULT false,
    capabilities jsonb,
    inventory    jsonb NOT NULL DEFAULT '{}',
    -- The API process that holds the worker's tunnel.
    tunnel_url   text,
    -- The admin's reason, while nothing new may be submitted.
    maintenance  text,
    -- Why its worker is turned away, while that speaks another version of the protocol.
    refusal      text,
    lease_holder text,
    last_seen_at timestamptz,
    created_at   timestamptz NOT NULL DEFAULT now()
);
CREATE UNIQUE INDEX one_default_cluster ON clusters (is_default) WHERE is_default;

CREATE TABLE cluster_grants (
    cluster_id text NOT NULL REFERENCES clusters,
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    PRIMARY KEY (project_id, cluster_id)
);

CREATE TABLE unhealthy_nodes (
    cluster_id     text NOT NULL REFERENCES clusters,
    name           text NOT NULL,
    reason         text NOT NULL,
    excluded_until timestamptz NOT NULL,
    PRIMARY KEY (cluster_id, name)
);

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

-- The last revision seen of each hub model, so that known models work while the hub is away.
CREATE TABLE base_models (
    name       text NOT NULL,
    -- Set for a model that only this project's token opens.
    project_id text REFERENCES projects ON DELETE CASCADE,
    pinned     jsonb NOT NULL,
    lacks_chat_template boolean NOT NULL DEFAULT false,
    checked_at timestamptz NOT NULL DEFAULT now(),
    created_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE NULLS NOT DISTINCT (name, project_id)
);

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
    api_key_id       text NOT NULL REFERENCES api_keys,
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
    last_event       bigint NOT NULL DEFAULT 0,
    highest_step     bigint NOT NULL DEFAULT -1,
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
);
CREATE INDEX ON jobs (api_key_id, request_sha256);
CREATE INDEX ON jobs (finished_at) WHERE ephemeral;
CREATE INDEX ON jobs (result_file_id) WHERE result_file_id IS NOT NULL;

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
    job_id     text NOT NULL REFERENCES jobs ON DELETE CASCADE,
    number     bigint NOT NULL,
    kind       text NOT NULL CHECK (kind IN ('message', 'metrics', 'rewind', 'log', 'telemetry')),
    created_at timestamptz NOT NULL,
    level      text NOT NULL,
    attempt    integer,
    node       integer,
    step       bigint,
    text       text,
    data       jsonb,
    -- This step was reported before, by an attempt that was interrupted.
    repeated   boolean NOT NULL DEFAULT false,
    -- The job went back to a checkpoint before this step.
    undone     boolean NOT NULL DEFAULT false,
    PRIMARY KEY (job_id, number)
);
CREATE INDEX ON job_events (job_id, kind, number) WHERE kind IN ('message', 'log', 'telemetry');
CREATE INDEX ON job_events (job_id, number) WHERE kind = 'metrics' AND data ? 'full_valid_loss';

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

CREATE TABLE models (
    id            text PRIMARY KEY,
    project_id    text NOT NULL REFERENCES projects ON DELETE CASCADE,
    cluster_id    text NOT NULL REFERENCES clusters,
    job_id        text REFERENCES jobs ON DELETE SET NULL,
    checkpoint_id text UNIQUE REFERENCES checkpoints ON DELETE CASCADE,
    base_model    jsonb NOT NULL,
    -- Null for an imported adapter.
    method        text,
    -- Null for a model with all its weights, which is a base model of its own.
    lora          jsonb,
    quantization  text,
    created_at    timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON models (project_id, created_at, id);
CREATE INDEX ON models (project_id, (base_model->>'name'), created_at, id)
    WHERE checkpoint_id IS NULL AND base_model->>'source' <> 'stored';
CREATE INDEX ON models (job_id);

CREATE TABLE model_files (
    model_id text NOT NULL REFERENCES models ON DELETE CASCADE,
    path     text NOT NULL,
    blob_id  bigint NOT NULL REFERENCES blobs,
    -- An adapter holds on to a base that is itself a stored result.
    of_base  boolean NOT NULL DEFAULT false,
    PRIMARY KEY (model_id, of_base, path)
);
CREATE INDEX ON model_files (blob_id);

-- An alias is its versions. The highest is in force, and a rollback removes that.
CREATE TABLE model_aliases (
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    name       text NOT NULL,
    version    integer NOT NULL,
    model_id   text NOT NULL REFERENCES models ON DELETE CASCADE,
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, name, version)
);
CREATE INDEX ON model_aliases (model_id);

CREATE VIEW current_aliases AS
SELECT * FROM model_aliases a
WHERE NOT EXISTS (SELECT FROM model_aliases WHERE project_id = a.project_id AND name = a.name AND version > a.version);

-- One project's use of one base model on one cluster. Its replicas are attempts.
CREATE TABLE deployments (
    id              text PRIMARY KEY,
    project_id      text NOT NULL REFERENCES projects ON DELETE CASCADE,
    cluster_id      text NOT NULL REFERENCES clusters,
    base_model      jsonb NOT NULL,
    serves          text NOT NULL CHECK (serves IN ('text', 'classes', 'images')),
    quantization    text,
    -- A hash of the three above: models with the same one can share a replica.
    foundation      text NOT NULL,
    -- A user has set it up, so it serves its models wherever they were trained.
    configured      boolean NOT NULL DEFAULT false,
    min_replicas    integer NOT NULL DEFAULT 0,
    max_replicas    integer NOT NULL DEFAULT 1,
    target_requests integer NOT NULL DEFAULT 16,
    idle_seconds    integer,
    resources       jsonb,
    last_used_at    timestamptz,
    -- Until then, a replica that ends is replaced.
    wanted_until    timestamptz,
    -- Replicas in a row that never came to listen, or crashed soon after.
    failures        integer NOT NULL DEFAULT 0,
    failed_at       timestamptz,
    last_error      text,
    -- The row goes once its last replica has.
    deleted         boolean NOT NULL DEFAULT false,
    created_at      timestamptz NOT NULL DEFAULT now(),
    CHECK (min_replicas <= max_replicas)
);
CREATE UNIQUE INDEX ON deployments (project_id, foundation, cluster_id) WHERE NOT deleted;

-- The requests that each API process has under way.
CREATE UNLOGGED TABLE deployment_loads (
    deployment_id text NOT NULL,
    process_id    text NOT NULL,
    requests      integer NOT NULL,
    noted_at      timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (deployment_id, process_id)
);

CREATE FUNCTION requests_under_way(deployment text) RETURNS bigint STABLE
RETURN (SELECT coalesce(sum(requests), 0) FROM deployment_loads
        WHERE deployment_id = deployment AND noted_at > now() - interval '3 seconds');

-- Also the record of GPU time, which is why an attempt outlives its job.
CREATE TABLE attempts (
    id                text PRIMARY KEY,
    project_id        text NOT NULL REFERENCES projects ON DELETE CASCADE,
    cluster_id        text NOT NULL REFERENCES clusters,
    job_id            text REFERENCES jobs ON DELETE SET NULL,
    deployment_id     text REFERENCES deployments ON DELETE SET NULL,
    number            integer NOT NULL,
    kind              text NOT NULL CHECK (kind IN ('prepare', 'run', 'serve')),
    state             text NOT NULL CHECK (state IN
        ('waiting', 'assigned', 'submitted', 'running', 'collecting', 'ended')),
    priority          smallint NOT NULL,
    not_before        timestamptz NOT NULL,
    stop              text CHECK (stop IN ('suspend', 'cancel')),
    saves_asked       integer NOT NULL DEFAULT 0,
    -- What the worker is told to do. It holds a replica's secret, so it goes when the attempt ends.
    work              jsonb,
    resources         jsonb NOT NULL,
    gpus              integer NOT NULL,
    detail            text,
    -- Waiting in Slurm for resources that an idle replica may be holding.
    blocked           boolean NOT NULL DEFAULT false,
    -- The same, while it waits in our own queue: whose resources those are.
    held_by           text CHECK (held_by IN ('cluster', 'project')),
    slurm_job_id      text,
    script            text,
    nodes             text[] NOT NULL DEFAULT '{}',
    -- Where a replica listens, and when Slurm will end it.
    address           text,
    deadline          timestamptz,
    -- The end of a replica's output.
    log               text,
    -- How many bytes of each of its append-only files have landed, by path.
    offsets           jsonb NOT NULL DEFAULT '{}',
    resumed_from_step bigint,
    last_step         bigint,
    saved_step        bigint,
    saving_seconds    double precision NOT NULL DEFAULT 0,
    outcome           text,
    cause             text,
    message           text,
    created_at        timestamptz NOT NULL DEFAULT now(),
    submitted_at      timestamptz,
    -- The allocation lasts from started_at to released_at.
    started_at        timestamptz,
    training_at       timestamptz,
    -- When it finished the last step that an earlier attempt had reached.
    caught_up_at      timestamptz,
    released_at       timestamptz,
    ended_at          timestamptz,
    CHECK (state = 'ended' OR (job_id IS NULL) = (kind = 'serve') AND (deployment_id IS NULL) = (kind <> 'serve')),
    CHECK ((state = 'ended') = (outcome IS NOT NULL) AND (state = 'ended') = (ended_at IS NOT NULL)),
    CHECK ((state = 'ended') = (work IS NULL)),
    CHECK (state <> 'ended' OR (started_at IS NULL) = (released_at IS NULL)),
    UNIQUE (job_id, number),
    UNIQUE (deployment_id, number)
);
CREATE UNIQUE INDEX one_live_attempt_per_job ON attempts (job_id) WHERE state <> 'ended';
CREATE INDEX ON attempts (cluster_id) WHERE state <> 'ended';
CREATE INDEX ON attempts (cluster_id, priority DESC, job_id) WHERE state = 'waiting';
CREATE INDEX ON attempts (project_id, coalesce(released_at, 'infinity')) WHERE gpus > 0 AND started_at IS NOT NULL;

CREATE FUNCTION gpu_hours(attempt attempts, since timestamptz) RETURNS double precision STABLE
RETURN CASE WHEN attempt.started_at IS NULL THEN 0 ELSE attempt.gpus * greatest(0,
    date_part('epoch', coalesce(attempt.released_at, now()) - greatest(attempt.started_at, since))) / 3600 END;

CREATE FUNCTION gpu_hours_this_month(project text) RETURNS double precision STABLE
RETURN (SELECT coalesce(sum(gpu_hours(a, date_trunc('month', now(), 'UTC'))), 0) FROM attempts a
        WHERE project_id = project AND gpus > 0 AND started_at IS NOT NULL
            AND coalesce(released_at, 'infinity') > date_trunc('month', now(), 'UTC'));
