-- Everything that keeps a blob from the janitor.
CREATE VIEW blob_uses AS
SELECT blob_id FROM files UNION ALL SELECT records_blob_id FROM files UNION ALL SELECT images_blob_id FROM files
UNION ALL SELECT blob_id FROM job_inputs UNION ALL SELECT blob_id FROM checkpoint_files
UNION ALL SELECT blob_id FROM artifacts UNION ALL SELECT blob_id FROM model_files
UNION ALL SELECT blob_id FROM snapshot_blobs;

-- What is deleted stops counting at once. A pack counts before any snapshot names it, and an upload from its start.
CREATE FUNCTION stored_bytes(project text) RETURNS bigint STABLE
RETURN (SELECT coalesce(sum(bytes), 0) FROM (
    SELECT bytes FROM blobs b WHERE project_id = project AND EXISTS (
        SELECT FROM (SELECT blob_id FROM blob_uses UNION ALL SELECT blob_id FROM packed_contents) uses WHERE blob_id = b.id)
    UNION ALL SELECT greatest(bytes, (SELECT sum(bytes) FROM upload_parts WHERE upload_id = u.id)) FROM uploads u
        WHERE project_id = project AND status = 'pending'
    UNION ALL SELECT bytes FROM files WHERE project_id = project AND status = 'uploaded' AND blob_id IS NULL) held);

-- Usage has no foreign keys: it outlives jobs, models and projects. GPU time comes here only with its project's
-- deletion, and is read from the attempts until then.
CREATE TABLE usage (
    project_id     text NOT NULL,
    day            date NOT NULL,
    user_id        text,
    cluster_id     text NOT NULL,
    model          text,
    gpu_hours      double precision NOT NULL DEFAULT 0,
    trained_tokens bigint NOT NULL DEFAULT 0,
    requests       bigint NOT NULL DEFAULT 0,
    input_tokens   bigint NOT NULL DEFAULT 0,
    output_tokens  bigint NOT NULL DEFAULT 0,
    images         bigint NOT NULL DEFAULT 0,
    CONSTRAINT usage_key UNIQUE NULLS NOT DISTINCT (day, project_id, user_id, cluster_id, model)
);

-- Each row of these two holds from its day, in UTC, until the next row's.
CREATE TABLE storage_levels (
    project_id text NOT NULL,
    day        date NOT NULL,
    bytes      bigint NOT NULL,
    PRIMARY KEY (project_id, day)
);

CREATE TABLE gpu_prices (
    cluster_id text NOT NULL REFERENCES clusters,
    day        date NOT NULL,
    price      double precision,
    PRIMARY KEY (cluster_id, day)
);

CREATE TABLE deleted_projects (
    id   text PRIMARY KEY,
    name text NOT NULL
);

CREATE FUNCTION today() RETURNS date STABLE RETURN (now() AT TIME ZONE 'UTC')::date;

CREATE FUNCTION gpu_price(cluster text, on_day date) RETURNS double precision STABLE
RETURN (SELECT price FROM gpu_prices WHERE cluster_id = cluster AND day <= on_day ORDER BY day DESC LIMIT 1);

-- Allocations' time, split at midnight in UTC. Days are counted in floats: numeric and time zones cost several times as much.
CREATE FUNCTION gpu_days(since timestamptz)
RETURNS TABLE (project_id text, day date, user_id text, cluster_id text, gpu_hours double precision) STABLE
BEGIN ATOMIC
    SELECT project_id, date '1970-01-01' + days, user_id, cluster_id, sum(gpus * date_part('epoch',
        least(until, to_timestamp((days + 1) * 86400::float8)) - greatest(started_at, to_timestamp(days * 86400::float8)))) / 3600
    FROM (SELECT a.project_id, a.user_id, a.cluster_id, gpus, started_at, coalesce(released_at, now()) AS until,
                 generate_series(floor(date_part('epoch', greatest(started_at, since)) / 86400)::int,
                                 floor(date_part('epoch', coalesce(released_at, now())) / 86400)::int) AS days
          FROM attempts a WHERE gpus > 0 AND started_at IS NOT NULL AND coalesce(released_at, 'infinity') > since) split
    WHERE until > greatest(started_at, to_timestamp(days * 86400::float8))
    GROUP BY project_id, days, user_id, cluster_id;
END;
