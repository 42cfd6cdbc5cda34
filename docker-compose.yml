# The wine shop on two replicas. See docs/deployment.md.
#   docker compose up --build --detach --wait
#   docker compose exec natter natter chat
# `--profile gateway` adds the HTTP gateway, and `--profile monitoring` Prometheus and Grafana.
# Only the gateway asks for a login, so all ports are on loopback.
name: natter

x-natter: &natter
  build: .
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  nats:
    image: nats:2.15-alpine
    command: [--config, /etc/nats/nats.conf]
    restart: unless-stopped
    ports: ["127.0.0.1:4222:4222"]
    volumes:
      - ./deploy/compose/nats.conf:/etc/nats/nats.conf:ro
      - nats:/data
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 5s

  natter:
    <<: *natter
    command: [serve, --config, /etc/natter/natter.toml]
    deploy:
      replicas: 2
    stop_grace_period: 30s # agent.drain_timeout_s, and time to leave
    volumes:
      - ./config/sommelier.toml:/etc/natter/natter.toml:ro
      - ./service/natter/demo/skills:/etc/natter/skills:ro
    environment:
      NATTER_NATS__URL: nats://nats:4222
      NATTER_RESOURCES__SKILLS: /etc/natter/skills
      # For a real model, set these in your shell or in .env. The empty ones are passed on only then.
      NATTER_LLM__BASE_URL: ${NATTER_LLM__BASE_URL:-http://model:8080/v1}
      NATTER_LLM__MODEL: ${NATTER_LLM__MODEL:-scripted}
      NATTER_LLM__API:
      NATTER_LLM__CONTEXT_WINDOW:
      OPENAI_API_KEY:
      ANTHROPIC_API_KEY:
    extra_hosts: ["host.docker.internal:host-gateway"]
    depends_on:
      nats: { condition: service_healthy }
      cellar: { condition: service_started }
      model: { condition: service_started }
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9464/readyz')"]
      interval: 5s
      start_period: 30s

  gateway:
    <<: *natter
    profiles: [gateway]
    command: [gateway]
    stop_grace_period: 15s # gateway.shutdown_s, and time to leave
    ports: ["127.0.0.1:8080:8080"]
    environment:
      NATTER_NATS__URL: nats://nats:4222
      NATTER_GATEWAY__LISTEN: 0.0.0.0:8080
      NATTER_GATEWAY__METRICS_LISTEN: 0.0.0.0:9464
      # Set your login provider in your shell or in .env. Without it, the gateway does not start.
      NATTER_GATEWAY__JWKS_URL:
      NATTER_GATEWAY__ISSUER:
      NATTER_GATEWAY__AUDIENCE:
      NATTER_GATEWAY__ALLOWED_ORIGINS:
    depends_on:
      natter: { condition: service_healthy }
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/readyz')"]
      interval: 5s
      start_period: 30s

  cellar:
    <<: *natter
    command: [demo, tools, --nats, "nats://nats:4222", --database, /var/lib/natter/shop.db]
    volumes:
      - cellar:/var/lib/natter
    depends_on:
      nats: { condition: service_healthy }

  model:
    <<: *natter
    command: [demo, model, --listen, "0.0.0.0:8080"]

  prometheus:
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/prometheus/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus

  grafana:
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/natter.json
    volumes:
      - ./deploy/compose/grafana-datasources.yml:/etc/grafana/provisioning/datasources/natter.yml:ro
      - ./deploy/compose/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/natter.yml:ro
      - ./deploy/grafana:/etc/grafana/dashboards:ro

volumes:
  nats:
  cellar:
  prometheus:
