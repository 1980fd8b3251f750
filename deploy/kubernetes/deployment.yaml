apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvevict
spec:
  replicas: 1
  progressDeadlineSeconds: 2400
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        # Only on loopback, as its API key does not guard every route. Probes go through the proxy.
        - name: server
          image: kvevict
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=127.0.0.1
            - --port=8001
            - --kv-preset=auto
            - --kv-presets=/etc/kvevict/presets.toml
            - --kv-shadow-rate=0.05
          env:
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: kvevict, key: api-key}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: kvevict, key: hf-token, optional: true}}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: "1"}
          startupProbe:  # half an hour, for a first download of the model
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: 8000}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: 8000}
            timeoutSeconds: 8
            failureThreshold: 6
          volumeMounts:
            - {name: presets, mountPath: /etc/kvevict, readOnly: true}
            - {name: models, mountPath: /root/.cache}
            - {name: shm, mountPath: /dev/shm}
        - name: proxy
          image: caddy:2.11.2
          env:
            - {name: PROXY_UPSTREAM, value: "127.0.0.1:8001"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          volumeMounts:
            - {name: proxy, mountPath: /etc/caddy, readOnly: true}
      volumes:
        - {name: presets, configMap: {name: kvevict-presets}}
        - {name: proxy, configMap: {name: kvevict-proxy}}
        - {name: models, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
