CREATE TABLE webhook_endpoints (
    id                  text PRIMARY KEY,
    project_id          text NOT NULL REFERENCES projects ON DELETE CASCADE,
    name                text NOT NULL,
    url                 text NOT NULL,
    event_types         text[] NOT NULL,
    format              text NOT NULL CHECK (format IN ('standard', 'slack')),
    enabled             boolean NOT NULL DEFAULT true,
    sealed_secret       bytea NOT NULL,
    signing_secret_hint text NOT NULL,
    old_sealed_secret   bytea,
    old_secret_until    timestamptz,
    -- The receiver's Retry-After, which holds back all of its deliveries.
    held_until          timestamptz,
    created_at          timestamptz NOT NULL DEFAULT now(),
    updated_at          timestamptz NOT NULL DEFAULT now(),
    CHECK ((old_sealed_secret IS NULL) = (old_secret_until IS NULL))
);
CREATE INDEX ON webhook_endpoints (project_id, id);

-- One event for one endpoint: both the queue and the log.
CREATE TABLE webhook_deliveries (
    id          text PRIMARY KEY,
    endpoint_id text NOT NULL REFERENCES webhook_endpoints ON DELETE CASCADE,
    event       jsonb NOT NULL,
    status      text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'succeeded', 'failed')),
    -- While a process has it in hand, this is when that claim runs out.
    due_at      timestamptz DEFAULT now(),
    claim       text,
    failures    integer NOT NULL DEFAULT 0,
    attempts    jsonb NOT NULL DEFAULT '[]',
    created_at  timestamptz NOT NULL DEFAULT now(),
    updated_at  timestamptz NOT NULL DEFAULT now(),
    CHECK ((status = 'pending') = (due_at IS NOT NULL))
);
CREATE INDEX ON webhook_deliveries (endpoint_id, id);
CREATE INDEX ON webhook_deliveries (endpoint_id, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX ON webhook_deliveries (updated_at);

CREATE TABLE announced_budgets (
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    month      timestamptz NOT NULL,
    gpu_hours  double precision NOT NULL,
    PRIMARY KEY (project_id, month, gpu_hours)
);

-- An MLflow server that a job's record is copied to, and how far that has come.
CREATE TABLE job_integrations (
    id            text PRIMARY KEY,
    job_id        text NOT NULL REFERENCES jobs ON DELETE CASCADE,
    position      integer NOT NULL,
    settings      jsonb NOT NULL,
    status        text NOT NULL DEFAULT 'forwarding' CHECK (status IN ('forwarding', 'finished', 'abandoned')),
    experiment_id text,
    run_id        text,
    params_sent   boolean NOT NULL DEFAULT false,
    -- The number of the last of the job's events that has been dealt with.
    last_event    bigint NOT NULL DEFAULT -1,
    due_at        timestamptz DEFAULT now(),
    claim         text,
    failures      integer NOT NULL DEFAULT 0,
    last_error    text,
    CHECK ((status = 'forwarding') = (due_at IS NOT NULL)),
    UNIQUE (job_id, position)
);
CREATE INDEX ON job_integrations (due_at) WHERE due_at IS NOT NULL;
