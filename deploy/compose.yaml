# Envoy, a bridge, two scorers and PostgreSQL. See docs/deployment.md.
name: scorer-service

x-scorer: &scorer
  build: ..
  restart: unless-stopped
  stop_grace_period: 150s  # Longer than a request's deadline, so that draining can finish.
  depends_on:
    postgres: {condition: service_healthy}
  environment:
    SCORER_DATABASE_URL: postgresql://scorer@postgres/scorer
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?choose a password for the database}
    SCORER_PROXY_SECRET: &secret ${SCORER_PROXY_SECRET:?choose 16 or more random characters}
    SCORER_MODEL: ${SCORER_MODEL:-}
    HF_TOKEN: ${HF_TOKEN:-}  # For a gated or private model.
  volumes:
    - models:/models
    - data:/data

services:
  envoy:
    image: envoyproxy/envoy:v1.40.2
    restart: unless-stopped
    environment:
      SCORER_PROXY_SECRET: *secret
    volumes:
      - ./envoy.yaml:/etc/envoy/envoy.yaml:ro
    ports:
      - 127.0.0.1:8080:8080

  bridge:
    build: ..
    command: [bridge, --upstream, "envoy:8080"]
    restart: unless-stopped
    stop_grace_period: 150s

  scorer-1: *scorer
  scorer-2: *scorer

  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: scorer
      POSTGRES_PASSWORD: *password
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, scorer]
      interval: 5s

volumes:
  data:
  models:
  postgres:
