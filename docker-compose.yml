# PostgreSQL, SeaweedFS, the API and a worker on one machine. docs/operations.md has the rest.
#
#   deploy/compose/new-env          # once: writes random secrets to .env
#   docker compose up --detach --build
name: tunery

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}

x-tuneryd: &tuneryd
  <<: *service
  image: tunery
  pull_policy: never
  user: "10001:10001"
  init: true
  # Jobs get 15 seconds to save, and requests 10 to finish.
  stop_grace_period: 40s

x-check: &check
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 60s

x-database-url: &database-url postgres://tunery:${POSTGRES_PASSWORD:?run deploy/compose/new-env}@postgres:5432/tunery

x-storage-keys: &storage-keys
  AWS_ACCESS_KEY_ID: tunery
  AWS_SECRET_ACCESS_KEY: ${STORAGE_PASSWORD:?run deploy/compose/new-env}
  AWS_EC2_METADATA_DISABLED: "true"

services:
  postgres:
    <<: *service
    image: postgres:18
    user: postgres
    command: [postgres, -c, listen_addresses=0.0.0.0, -c, port=5432]
    environment:
      POSTGRES_USER: tunery
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/compose/new-env}
      POSTGRES_DB: tunery
    shm_size: 256m
    stop_grace_period: 60s
    volumes: ["postgres:/var/lib/postgresql"]
    networks: [stores]
    healthcheck:
      <<: *check
      # Over TCP, which the image's first-time set-up keeps closed.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=tunery]

  storage:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    user: "1000:1000"
    entrypoint: [weed]
    command:
      - server
      - -dir=/data
      # Master, volume server and filer ask for no password, so only S3 is reachable from outside the container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.port=9333
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.port=9340
      - -volume.max=100000
      - -volume.preStopSeconds=0
      - -filer.port=8888
      - -filer.localSocket=/data/filer.sock
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -s3.localSocket=/data/s3.sock
    environment: *storage-keys
    volumes: ["storage:/data"]
    networks: [stores]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  api:
    <<: *tuneryd
    build: .
    pull_policy: build
    command: [serve]
    # Any other setting of docs/configuration.md.
    env_file: [{path: api.env, required: false}]
    environment:
      <<: *storage-keys
      AWS_ENDPOINT_URL: http://storage:8333
      DATABASE_URL: *database-url
      TUNERY_LISTEN: 0.0.0.0:8080
      TUNERY_PUBLIC_URL: ${TUNERY_PUBLIC_URL:-http://127.0.0.1:8080}
      TUNERY_STORAGE_URL: s3://tunery
      TUNERY_SCRATCH_DIR: /var/lib/tunery/scratch
      TUNERY_ADMIN_KEY: ${TUNERY_ADMIN_KEY:?run deploy/compose/new-env}
      TUNERY_SECRET_KEY: ${TUNERY_SECRET_KEY:?run deploy/compose/new-env}
      TUNERY_METRICS_TOKEN: ${TUNERY_METRICS_TOKEN:?run deploy/compose/new-env}
    ports: ["${PUBLISH_AT:-127.0.0.1:8080}:8080"]
    volumes: ["api:/var/lib/tunery"]
    networks: [stores, workers, monitoring]
    depends_on:
      postgres: {condition: service_healthy}
      storage: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, curl, -fsS, "http://127.0.0.1:8080/readyz"]

  # Registers the worker's cluster and exits, so that the worker itself never has the database's password.
  register:
    <<: *tuneryd
    restart: "no"
    command: [admin, ensure-cluster, local, --default]
    environment:
      DATABASE_URL: *database-url
      TUNERY_CLUSTER_TOKEN: ${TUNERY_CLUSTER_TOKEN:?run deploy/compose/new-env}
    networks: [stores]
    depends_on:
      api: {condition: service_healthy}

  worker:
    <<: *tuneryd
    hostname: worker
    command: [worker, --profile, /etc/tunery/worker.toml]
    env_file: [{path: worker.env, required: false}]
    environment:
      TUNERY_URL: http://api:8080
      TUNERY_CLUSTER_TOKEN: ${TUNERY_CLUSTER_TOKEN:?run deploy/compose/new-env}
      TUNERY_CACHE_DIR: /var/cache/tunery
    # Ranks exchange tensors through shared memory.
    shm_size: 8g
    volumes:
      - ./deploy/compose/worker.toml:/etc/tunery/worker.toml:ro
      - work:/var/lib/tunery
      - cache:/var/cache/tunery
    networks: [workers]
    depends_on:
      api: {condition: service_healthy}
      register: {condition: service_completed_successfully}
    healthcheck:
      <<: *check
      # It listens on no port. This shows that it can reach the API, and that its token is taken.
      test:
        - CMD-SHELL
        - 'echo "Authorization: Bearer $$TUNERY_CLUSTER_TOKEN" | curl -fsS -H @- "$$TUNERY_URL/worker/v1/identity"'

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    user: nobody
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.listen-address=0.0.0.0:9090
    secrets: [metrics_token]
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    networks: [monitoring]
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    profiles: [monitoring]
    image: grafana/grafana:12.2.0
    user: "472"
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run deploy/compose/new-env}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tunery.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/tunery.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/tunery.yml:ro
      - ./deploy/grafana/tunery.json:/etc/grafana/dashboards/tunery.json:ro
      - grafana:/var/lib/grafana
    networks: [monitoring]
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

secrets:
  metrics_token: {environment: TUNERY_METRICS_TOKEN}

# Jobs run in the worker's container, which has no way to the database or the bucket.
networks:
  stores: {internal: true}
  workers:
  monitoring:

volumes:
  postgres:
  storage:
  api:
  work:
  cache:
  prometheus:
  grafana:
