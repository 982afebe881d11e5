-- Who changed what. Nothing here is a foreign key, since an event outlives all that it names.
CREATE TABLE audit_events (
    id           text PRIMARY KEY,
    project_id   text,
    project_name text,
    actor        text NOT NULL CHECK (actor IN ('key', 'user', 'operator', 'stranger')),
    key_id       text,
    key_name     text,
    user_id      text,
    action       text NOT NULL,
    target_id    text NOT NULL,
    details      jsonb NOT NULL,
    request_id   text,
    address      text,
    created_at   timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON audit_events (project_id, id);
CREATE INDEX ON audit_events (target_id, id);

CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '% is append-only', TG_TABLE_NAME;
END $$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit_events
FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();

-- Null leaves a key to its project, and a project to the service's setting.
ALTER TABLE projects ADD requests_per_minute integer, ADD model_requests_per_minute integer, ADD max_stored_bytes bigint;
ALTER TABLE api_keys ADD requests_per_minute integer, ADD model_requests_per_minute integer;

-- How much of each kind a job's attempts have put in job_events: never less than is there.
CREATE TABLE job_volumes (
    job_id     text NOT NULL REFERENCES jobs ON DELETE CASCADE,
    kind       text NOT NULL,
    bytes      bigint NOT NULL,
    counted_to bigint NOT NULL,
    -- The job's events say that some were dropped.
    told       boolean NOT NULL DEFAULT false,
    PRIMARY KEY (job_id, kind)
);
