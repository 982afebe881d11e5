-- Also the record of GPU time, which is why an attempt outlives its job.
CREATE TABLE attempts (
    id                text PRIMARY KEY,
    project_id        text NOT NULL REFERENCES projects ON DELETE CASCADE,
    cluster_id        text NOT NULL REFERENCES clusters,
    user_id           text,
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
-- As for jobs.
) WITH (fillfactor = 70);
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
