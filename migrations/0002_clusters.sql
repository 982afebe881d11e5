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
    -- The `last_seen_at` of the silence that has been announced.
    announced_silence timestamptz,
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

-- Tokens that were replaced, and work until their worker has been given the new one.
CREATE TABLE retiring_cluster_tokens (
    sha256     text PRIMARY KEY,
    cluster_id text NOT NULL REFERENCES clusters ON DELETE CASCADE,
    expires_at timestamptz NOT NULL
);

CREATE VIEW live_cluster_tokens AS
SELECT token_sha256 AS sha256, id AS cluster_id FROM clusters
UNION ALL SELECT sha256, cluster_id FROM retiring_cluster_tokens WHERE expires_at > now();
