-- Who changed what. Nothing here is a foreign key, since an event outlives all that it names.
CREATE TABLE audit_events (
    id           text PRIMARY KEY,
    project_id   text,
    project_name text,
    actor        text NOT NULL CHECK (actor IN ('key', 'user', 'operator')),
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
