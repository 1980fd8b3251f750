# Without a GPU: docker compose -f deploy/compose.cpu.yaml up --build
name: kvevict
services:
  server:
    extends: {file: services.yaml, service: server}
    build:
      args: {DEVICE: cpu}
  proxy:
    extends: {file: services.yaml, service: proxy}
  prometheus:
    extends: {file: services.yaml, service: prometheus}
  grafana:
    extends: {file: services.yaml, service: grafana}

volumes: {models: {}, prometheus: {}, grafana: {}}
