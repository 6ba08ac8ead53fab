# A coordinator, two gateways, and prefill and decode engines that register themselves.
#
# It needs the image vllm-kvratchet, which is vLLM's image after `pip install '.[gateway]'` in a clone. It also needs:
#
#   kubectl create secret generic kvratchet \
#     --from-literal=KVRATCHET_SECRET="$(openssl rand -hex 32)" --from-literal=KVRATCHET_API_KEY="$(openssl rand -hex 32)"
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: coordinator }
    spec:
      replicas: 1
      strategy: { type: Recreate }  # Two at once would each know only some of the engines.
      selector: { matchLabels: { app: kvratchet, part: coordinator } }
      template:
        metadata: { labels: { app: kvratchet, part: coordinator } }
        spec:
          containers:
            - name: coordinator
              image: vllm-kvratchet
              command: [kvratchet, coordinator]
              args: ["--listen=tcp://0.0.0.0:7100", "--advertise=tcp://coordinator:7100", --log=coordinator.db]
              envFrom: &secrets [{ secretRef: { name: kvratchet } }]
              workingDir: /logs
              volumeMounts: [{ name: logs, mountPath: /logs }]
          volumes: [{ name: logs, emptyDir: {} }]

  - apiVersion: v1
    kind: Service
    metadata: { name: coordinator }
    spec:
      selector: { app: kvratchet, part: coordinator }
      ports: [{ port: 7100 }]

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: gateway }
    spec:
      replicas: 2
      strategy: { rollingUpdate: { maxUnavailable: 0 } }
      selector: { matchLabels: { app: kvratchet, part: gateway } }
      template:
        metadata: { labels: { app: kvratchet, part: gateway } }
        spec:
          terminationGracePeriodSeconds: 610  # The gateway waits up to 600 s for its open requests.
          containers:
            - name: gateway
              image: vllm-kvratchet
              command: [kvratchet, gateway]
              args: ["--coordinator=tcp://coordinator:7100", "--listen=tcp://$(POD_IP):7101", --host=0.0.0.0, --drain-delay=10]
              envFrom: *secrets
              env: [{ name: POD_IP, valueFrom: &address { fieldRef: { fieldPath: status.podIP } } }]
              # /ready stays on for 30 s without a coordinator, so the gateways stay in the Service while it restarts.
              readinessProbe: { httpGet: { path: /ready, port: 8000 }, periodSeconds: 2 }
              livenessProbe: { httpGet: { path: /health, port: 8000 }, initialDelaySeconds: 10, timeoutSeconds: 5 }

  - apiVersion: v1
    kind: Service
    metadata: { name: gateway }
    spec:
      selector: { app: kvratchet, part: gateway }
      ports: [{ port: 80, targetPort: 8000 }]

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: prefill }
    spec:
      replicas: 1
      selector: { matchLabels: { app: kvratchet, part: engine, role: prefill } }
      template:
        metadata: { labels: { app: kvratchet, part: engine, role: prefill } }
        spec:
          terminationGracePeriodSeconds: 130
          containers:
            - &engine
              name: engine
              image: vllm-kvratchet
              command: [python3, -m, vllm.entrypoints.openai.api_server]
              args:
                - --model=HuggingFaceTB/SmolLM2-135M-Instruct
                - --shutdown-timeout=120
                - >-
                  --kv-transfer-config={"kv_connector": "KvratchetConnector", "kv_role": "$(KV_ROLE)",
                  "kv_connector_module_path": "kvratchet.connectors.vllm",
                  "kv_connector_extra_config": {"port": 8000, "coordinator": "tcp://coordinator:7100"}}
              envFrom: *secrets
              env: [{ name: VLLM_HOST_IP, valueFrom: *address }, { name: KV_ROLE, value: kv_producer }]
              resources: { limits: { nvidia.com/gpu: 1 } }
              readinessProbe: { httpGet: { path: /health, port: 8000 } }
              volumeMounts: [{ name: shm, mountPath: /dev/shm }]
          volumes: &shm [{ name: shm, emptyDir: { medium: Memory } }]

  - apiVersion: apps/v1
    kind: Deployment
    metadata: { name: decode }
    spec:
      replicas: 2
      selector: { matchLabels: { app: kvratchet, part: engine, role: decode } }
      template:
        metadata: { labels: { app: kvratchet, part: engine, role: decode } }
        spec:
          terminationGracePeriodSeconds: 130
          containers:
            - <<: *engine
              env: [{ name: VLLM_HOST_IP, valueFrom: *address }, { name: KV_ROLE, value: kv_consumer }]
          volumes: *shm

  # Engines trust whoever reaches them, so only these pods may.
  - apiVersion: networking.k8s.io/v1
    kind: NetworkPolicy
    metadata: { name: engines }
    spec:
      podSelector: { matchLabels: { app: kvratchet, part: engine } }
      ingress: [{ from: [{ podSelector: { matchLabels: { app: kvratchet } } }] }]
