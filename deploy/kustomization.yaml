# kubectl apply -k deploy. docs/operations.md says what must exist first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
labels:
  - pairs: {app.kubernetes.io/name: kvevict}
    includeSelectors: true
images:
  - {name: kvevict, newName: registry.example.com/kvevict, newTag: "1"}
resources:
  - kubernetes/deployment.yaml
  - kubernetes/service.yaml
  - kubernetes/servicemonitor.yaml
  - kubernetes/rules.yaml
configMapGenerator:
  # The names of these two get a hash of their content, so a change restarts the pods.
  - {name: kvevict-presets, files: [kubernetes/presets.toml]}
  - {name: kvevict-proxy, files: [caddy/Caddyfile]}
  - name: kvevict-dashboards
    files:
      - kvevict-accuracy.json=grafana/dashboards/accuracy.json
      - kvevict-occupancy.json=grafana/dashboards/occupancy.json
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}  # which the sidecar of Grafana's Helm chart loads
