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
