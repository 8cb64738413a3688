# docker compose -f deploy/compose.yaml up                  the proxy, its ledger, Prometheus and Grafana
# docker compose -f deploy/compose.yaml --profile load up   the same, with simulated traffic
name: seamline

x-image: &image
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  read_only: true
  tmpfs: [/tmp]

services:
  seamline:
    <<: *image
    command: [serve, --config, /etc/seamline/seamline.toml]
    # Taken from your shell, if it is set there. It opens the console and the management API.
    environment: [SEAMLINE_ADMIN_TOKEN]
    volumes: ["./compose.seamline.toml:/etc/seamline/seamline.toml:ro", "ledger-socket:/var/run/postgresql"]
    depends_on:
      postgres: {condition: service_healthy}
    ports: ["127.0.0.1:8790:8790"]
    stop_grace_period: 70s
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8790/healthz')"]
      interval: 10s

  # It has no network, and only the proxy shares its socket, so there is no password to keep.
  postgres:
    image: postgres:17
    network_mode: none
    environment: {POSTGRES_USER: seamline, POSTGRES_HOST_AUTH_METHOD: trust}
    volumes: ["ledger:/var/lib/postgresql/data", "ledger-socket:/var/run/postgresql"]
    restart: unless-stopped
    healthcheck:
      # Over TCP, since the server that first creates the database already answers on the socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, seamline]
      interval: 5s
      retries: 12

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/seamline.json
      PROMETHEUS_URL: http://prometheus:9090
      DASHBOARDS: /etc/grafana/dashboards
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

  simulator:
    <<: *image
    profiles: [load]
    command: [simulate, --host, 0.0.0.0]

  load:
    profiles: [load]
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: bench
    # The model's prefix sends this traffic to the simulator, never to the default provider.
    command: >-
      run --target http://seamline:8790 --model simulator/claude-sonnet-4-6
      --agents 10 --transcript-kb 100 --damaged 0.2 --seconds 3600 --output /tmp/results
    depends_on:
      seamline: {condition: service_healthy}
      simulator: {condition: service_started}

volumes:
  ledger:
  ledger-socket:
  prometheus:
