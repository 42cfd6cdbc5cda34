image:
  repository: "" # required: where you pushed the image
  tag: "" # by default the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

nameOverride: "" # in place of "natter" in names and labels; it cannot change in an upgrade, as selectors hold it
fullnameOverride: "" # the whole name of the objects
commonLabels: {} # on every object and pod
commonAnnotations: {} # on every object

replicas: 3 # not used with autoscaling

# natter's configuration, with the sections and keys of its TOML file. A change rolls the pods.
# It goes into a ConfigMap, so passwords and keys are refused here.
config:
  nats:
    url: nats://nats:4222
    stream_replicas: 3
    partitions: 16 # fixed once natter has started, and the most replicas that can have work
  llm:
    model: "" # required
  agent:
    drain_timeout_s: 25 # the pods' grace period is 5 s longer

# Existing Secrets. Each key of these becomes a variable, such as OPENAI_API_KEY or NATTER_NATS__TOKEN.
envSecrets: []
# Each key of these becomes a file, /etc/natter-secrets/<Secret>/<key>, which follows the Secret without a restart.
fileSecrets: []

# As in a pod's specification.
env: []
volumes: []
volumeMounts: []
initContainers: [] # one with `restartPolicy: Always` is a sidecar that outlasts the drain
extraContainers: []
serviceAccountName: ""
priorityClassName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}

# A replica uses one core at most. A CPU limit would stall its heartbeats, and cost it its partitions.
resources:
  requests: { cpu: 250m, memory: 512Mi }
  limits: { memory: 1Gi }

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }

spread:
  topologyKeys: [kubernetes.io/hostname, topology.kubernetes.io/zone]
  whenUnsatisfiable: ScheduleAnyway

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

autoscaling:
  kind: none # hpa: on CPU. keda: on CPU and on the work that waits or is under way.
  minReplicas: 3
  maxReplicas: 8 # at most config.nats.partitions
  cpu: 600m # the target for each replica
  work: 200 # keda: the target for each replica; keep it under limits.model_calls
  prometheusUrl: "" # keda: required
  prometheusMetadata: {} # keda: more of the trigger's metadata, such as authModes: bearer
  authenticationRef: {} # keda: the name, and perhaps the kind, of your TriggerAuthentication

serviceMonitor:
  enabled: false
  interval: 15s
  scrapeTimeout: ""
  relabelings: [] # keep `job` and `namespace`, which the alerts and KEDA select by
  metricRelabelings: []
  labels: {}

prometheusRule:
  enabled: false
  runbookUrl: docs/monitoring.md # where you serve that page
  labels: {}

# For all pods. DNS is always allowed.
networkPolicy:
  enabled: false
  metricsFrom:
    - namespaceSelector:
        matchLabels: { kubernetes.io/metadata.name: monitoring }
  gatewayFrom: [] # who may reach the gateway's port, such as the namespace of your ingress controller
  egress:
    - to:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: nats }
      ports: [{ port: 4222 }]
    - ports: [{ port: 443 }] # the model's provider, and the login provider's keys

# The HTTP gateway. It shares config's nats.url, nats.prefix, limits, log and tracing, and no login.
gateway:
  enabled: false
  replicas: 2
  config: # the [gateway] section, without its addresses
    jwks_url: "" # required
    issuer: "" # required
    audience: "" # required
    shutdown_s: 10 # the pods' grace period is 10 s longer
  nats: {} # more of its [nats] section, such as user and inbox_prefix
  envSecrets: [] # also fileSecrets, env, volumes and the like, as for the replicas
  resources:
    requests: { cpu: 100m, memory: 256Mi }
    limits: { memory: 1Gi }
  ingress:
    enabled: false
    host: "" # required
    className: ""
    tlsSecret: "" # an existing Secret with the host's certificate
    annotations: {} # have your controller take bodies of limits.file_bytes, and not buffer responses

# Ordinary MCP servers, each put on NATS by a Deployment of its own and added to config.mcp. See docs/deployment.md.
#   crm:
#     url: https://crm.example.com/mcp
#     headers: ["Authorization: Bearer ${CRM_TOKEN}"]
#     envSecrets: [nats-login, crm]
bridges: {}
bridgeResources:
  requests: { cpu: 50m, memory: 128Mi }
  limits: { memory: 512Mi }
