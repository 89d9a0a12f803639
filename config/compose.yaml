# Three gateways that act as one pool, on PostgreSQL. See docs/deployment.md.
#
#   export ROTAGATE_PASSWORD=... ROTAGATE_TOKEN=... POSTGRES_PASSWORD=...   # the last goes into a URL
#   docker compose -f config/compose.yaml up -d --build
#   rotagate import proxies.txt

name: rotagate

x-gateway: &gateway
  build: ..
  environment:
    ROTAGATE_PASSWORD: ${ROTAGATE_PASSWORD:?clients need a password}
    ROTAGATE_TOKEN: ${ROTAGATE_TOKEN:?the admin API needs a token}
    ROTAGATE_STATE: postgresql://rotagate:${POSTGRES_PASSWORD}@database/rotagate
  volumes: ["./server.yaml:/config/gateway.yaml:ro"]
  depends_on:
    database: {condition: service_healthy}
  restart: unless-stopped
  stop_grace_period: 30s

services:
  gateway-1:
    <<: *gateway
    ports: ["127.0.0.1:8899-8901:8899-8901"]
  gateway-2:
    <<: *gateway
    ports: ["127.0.0.1:8909-8911:8899-8901"]
  gateway-3:
    <<: *gateway
    ports: ["127.0.0.1:8919-8921:8899-8901"]

  database:
    image: postgres:15
    environment:
      POSTGRES_USER: rotagate
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?the database needs a password}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=rotagate]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  database:
