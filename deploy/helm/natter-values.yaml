# An example: three monitored replicas on the NATS of nats-values.yaml. Set image.repository as well.
config:
  llm:
    model: gpt-6-luna
    context_window: 272000
  agent:
    system_prompt: You are a helpful assistant.

envSecrets: [nats-login, model-key]

# Your Prometheus picks these up by a label. kube-prometheus-stack wants the name of its own release.
serviceMonitor:
  enabled: true
  labels: { release: kube-prometheus-stack }
prometheusRule:
  enabled: true
  labels: { release: kube-prometheus-stack }
