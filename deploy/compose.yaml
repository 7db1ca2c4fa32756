# The daemon with Prometheus and Grafana, all reachable from this computer alone:
#   GRAFANA_PASSWORD=... docker compose -f deploy/compose.yaml up
name: crossband

services:
  crossband:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    # Every interface of the container; `ports` decides who can reach them.
    # Remove --publish-images before opening a port beyond loopback.
    command: >-
      run /etc/crossband/rig.yaml --publish tcp://0.0.0.0:5757 --metrics 0.0.0.0:9757
      --publish-images on
    ports: ["127.0.0.1:5757:5757"]
    volumes: ["./rig.yaml:/etc/crossband/rig.yaml:ro"]
    read_only: true
    tmpfs: [/tmp, /home/crossband]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for the user admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/crossband/dashboard.json
    volumes:
      - ./grafana/dashboard.json:/etc/crossband/dashboard.json:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/crossband.yaml:ro
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/crossband.yaml:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

volumes:
  grafana:
  prometheus:
