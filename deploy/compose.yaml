# On NVIDIA GPUs: docker compose -f deploy/compose.yaml up --build
name: kvevict
services:
  server:
    extends: {file: services.yaml, service: server}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
  proxy:
    extends: {file: services.yaml, service: proxy}
  prometheus:
    extends: {file: services.yaml, service: prometheus}
  grafana:
    extends: {file: services.yaml, service: grafana}

volumes: {models: {}, prometheus: {}, grafana: {}}
