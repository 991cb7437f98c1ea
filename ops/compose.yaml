# PostgreSQL, a durable Redis and the service, on one host. Ports are published on its loopback only.
# Set POSTGRES_PASSWORD, SERVICE_PASSWORD and REDIS_PASSWORD in ops/.env. They go into URLs, and `openssl rand -hex 16`
# makes safe ones. The service may write the tables that the role `app` creates in the schema `public`. Then run:
#   docker compose --file ops/compose.yaml up --build
name: pgsluice

services:
  pgsluice:
    build:
      context: ..
      dockerfile: ops/Dockerfile
    environment:
      PGSLUICE_DATABASE_URL: postgresql://pgsluice_service:${SERVICE_PASSWORD:?set a password}@postgres/app
      PGSLUICE_QUEUE_URL: redis://:${REDIS_PASSWORD:?set a password}@redis:6379/0
      PGSLUICE_METRICS_ADDRESS: 0.0.0.0:9737
    ports: ["127.0.0.1:9737:9737"]
    depends_on: [postgres, redis]
    # The service takes up to 20 s to finish the batches in flight.
    stop_grace_period: 30s
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]

  redis:
    image: redis:7
    # With these, a write that Redis has acknowledged is on disk, and a full Redis refuses instead of evicting.
    command: >-
      redis-server --appendonly yes --appendfsync always --maxmemory 1gb --maxmemory-policy noeviction
      --requirepass ${REDIS_PASSWORD:?set a password}
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped

  postgres:
    image: postgres:15
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set a password}
      SERVICE_PASSWORD: ${SERVICE_PASSWORD:?set a password}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql/data", "./compose-role.sql:/docker-entrypoint-initdb.d/role.sql:ro"]
    restart: unless-stopped

volumes:
  redis:
  postgres:
