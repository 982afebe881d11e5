-- For PostgreSQL 15 and later, with no extensions. Ids are made by the service and sort by age.

CREATE TABLE projects (
    id                        text PRIMARY KEY,
    name                      text NOT NULL CONSTRAINT project_name_is_unique UNIQUE,
    max_priority              smallint NOT NULL DEFAULT 3,
    max_gpus                  integer,
    gpu_hours_per_month       double precision,
    -- For these three, null leaves it to the service's setting.
    requests_per_minute       integer,
    model_requests_per_minute integer,
    max_stored_bytes          bigint,
    deleting                  boolean NOT NULL DEFAULT false,
    created_at                timestamptz NOT NULL DEFAULT now()
);

-- Users are disabled, never deleted, so that their jobs and audit events keep a name.
CREATE TABLE users (
    id                text PRIMARY KEY,
    email             text NOT NULL CONSTRAINT email_is_unique UNIQUE,
    -- Vouched for by an instance admin or the identity provider, and not just by a project's owner.
    email_verified    boolean NOT NULL,
    name              text,
    instance_admin    boolean NOT NULL DEFAULT false,
    disabled          boolean NOT NULL DEFAULT false,
    password_hash     text,
    oidc_issuer       text,
    oidc_subject      text,
    last_signed_in_at timestamptz,
    created_at        timestamptz NOT NULL DEFAULT now(),
    CHECK ((oidc_issuer IS NULL) = (oidc_subject IS NULL)),
    UNIQUE (oidc_issuer, oidc_subject)
);

CREATE TABLE members (
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    user_id    text NOT NULL REFERENCES users,
    role       text NOT NULL CHECK (role IN ('viewer', 'member', 'owner')),
    created_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (project_id, user_id)
);
CREATE INDEX ON members (user_id);

-- Null where the user has no access.
CREATE FUNCTION role_of(person text, project text) RETURNS text STABLE
RETURN (SELECT CASE WHEN instance_admin THEN 'owner'
                    ELSE (SELECT role FROM members WHERE user_id = person AND project_id = project) END
        FROM users WHERE id = person AND NOT disabled);

CREATE TABLE sessions (
    id           text PRIMARY KEY,
    user_id      text NOT NULL REFERENCES users,
    -- Of the proof that its access tokens carry, which is itself the hash of its refresh token.
    sha256       text NOT NULL UNIQUE,
    method       text NOT NULL CHECK (method IN ('password', 'link', 'oidc')),
    address      text NOT NULL,
    user_agent   text,
    created_at   timestamptz NOT NULL DEFAULT now(),
    last_used_at timestamptz NOT NULL DEFAULT now(),
    expires_at   timestamptz NOT NULL
);
CREATE INDEX ON sessions (user_id);

CREATE TABLE api_keys (
    id                        text PRIMARY KEY,
    project_id                text NOT NULL REFERENCES projects ON DELETE CASCADE,
    user_id                   text REFERENCES users,
    name                      text NOT NULL,
    role                      text NOT NULL CHECK (role IN ('viewer', 'member', 'owner')),
    instance_admin            boolean NOT NULL,
    sha256                    text NOT NULL UNIQUE,
    hint                      text NOT NULL,
    -- For these two, null leaves it to the project.
    requests_per_minute       integer,
    model_requests_per_minute integer,
    created_at                timestamptz NOT NULL DEFAULT now(),
    last_used_at              timestamptz,
    expires_at                timestamptz,
    revoked_at                timestamptz
);
CREATE INDEX ON api_keys (project_id, id);
CREATE INDEX ON api_keys (user_id) WHERE user_id IS NOT NULL;

-- The keys that work now, each with no more than its user has now.
CREATE VIEW live_keys AS
SELECT k.id, sha256, project_id, user_id, expires_at, last_used_at,
    CASE WHEN held IN ('owner', k.role) OR k.role = 'viewer' THEN k.role ELSE held END AS role,
    k.instance_admin AND u.instance_admin IS NOT FALSE AS instance_admin
FROM api_keys k LEFT JOIN users u ON u.id = k.user_id,
    -- OFFSET keeps the planner from calling role_of once for each mention of `held`.
    LATERAL (SELECT CASE WHEN user_id IS NULL THEN 'owner' ELSE role_of(user_id, project_id) END AS held OFFSET 0) h
WHERE revoked_at IS NULL AND coalesce(expires_at, 'infinity') > now() AND held IS NOT NULL;

-- One-time links. An invitation names a project, a role and an address; the others name a user.
CREATE TABLE links (
    id            text PRIMARY KEY,
    purpose       text NOT NULL CHECK (purpose IN ('invitation', 'set_password', 'sign_in')),
    sha256        text NOT NULL UNIQUE,
    user_id       text REFERENCES users,
    project_id    text REFERENCES projects ON DELETE CASCADE,
    role          text CHECK (role IN ('viewer', 'member', 'owner')),
    email         text,
    -- Both are null for the operator.
    maker_key_id  text REFERENCES api_keys ON DELETE CASCADE,
    maker_user_id text REFERENCES users,
    created_at    timestamptz NOT NULL DEFAULT now(),
    expires_at    timestamptz NOT NULL,
    CHECK (CASE WHEN purpose = 'invitation' THEN (project_id, role, email) IS NOT NULL AND user_id IS NULL
                ELSE (project_id, role, email) IS NULL AND user_id IS NOT NULL END)
);

-- A link works only while its maker could make it again.
CREATE VIEW live_links AS
SELECT l.id, purpose, l.sha256, l.user_id, l.project_id, l.role, l.email, maker_user_id, l.created_at, l.expires_at, by_admin
FROM links l LEFT JOIN live_keys k ON k.id = maker_key_id LEFT JOIN users u ON u.id = maker_user_id,
    LATERAL (SELECT CASE WHEN maker_key_id IS NOT NULL THEN k.instance_admin IS TRUE
                         ELSE (u.instance_admin AND NOT u.disabled) IS NOT FALSE END AS by_admin) a
WHERE l.expires_at > now() AND (by_admin OR purpose = 'invitation' AND 'owner' =
    CASE WHEN maker_key_id IS NULL THEN role_of(maker_user_id, l.project_id) WHEN k.project_id = l.project_id THEN k.role END);

-- Passwords tried and not found right. An empty `account` or `address` stands for all of them.
CREATE TABLE password_guesses (
    account  text NOT NULL,
    address  text NOT NULL,
    guesses  integer NOT NULL,
    reset_at timestamptz NOT NULL,
    PRIMARY KEY (account, address)
);

-- What all API processes and `tuneryd admin` share.
CREATE TABLE instance (
    is_the_one   boolean PRIMARY KEY DEFAULT true CHECK (is_the_one),
    -- Says whose a backup is. A replacement keeps it, and a copy gets another.
    id           text NOT NULL DEFAULT gen_random_uuid(),
    -- Both are noted in object storage too, which is how a copy of the database knows that it is one.
    storage_id   text NOT NULL DEFAULT gen_random_uuid(),
    storage_turn bigint NOT NULL DEFAULT 0,
    signing_key  text NOT NULL,
    public_url   text NOT NULL
);

CREATE TABLE secrets (
    id         text PRIMARY KEY,
    project_id text NOT NULL REFERENCES projects ON DELETE CASCADE,
    name       text NOT NULL,
    sealed     bytea NOT NULL, -- nonce, then AES-256-GCM ciphertext
    -- The only hosts that the service may send it to. Without any, it is for the hub and for jobs.
    hosts      text[] NOT NULL DEFAULT '{}',
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    UNIQUE (project_id, name)
);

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
