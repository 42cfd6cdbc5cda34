# Values for NATS's official chart (nats/nats, 1.0 or newer): three servers, every write synced, an encrypted store.
# They expect a Secret `nats-store` with `key`, and a Secret `nats-login` with `NATTER_NATS__TOKEN`.
# NATS parses what a variable holds, so start both values with a letter. The chart unquotes `<< … >>`.
config:
  # The servers do not log in to each other: keep other pods away from port 6222, or set cluster.tls.
  cluster:
    enabled: true
    replicas: 3
  jetstream:
    enabled: true
    fileStore:
      pvc:
        size: 20Gi
    merge:
      sync_interval: always
      cipher: chachapoly
      key: << $STORE_KEY >>
  merge:
    # Whoever has the token can speak as any sender. docs/security.md has a user for each role.
    authorization:
      token: << $TOKEN >>

container:
  image:
    tag: 2.15-alpine
  env:
    GOMEMLIMIT: 1800MiB
    STORE_KEY:
      valueFrom:
        secretKeyRef: { name: nats-store, key: key }
    TOKEN:
      valueFrom:
        secretKeyRef: { name: nats-login, key: NATTER_NATS__TOKEN }
  merge:
    resources:
      requests: { cpu: 500m, memory: 2Gi }
      limits: { memory: 2Gi }

podTemplate:
  topologySpreadConstraints:
    kubernetes.io/hostname:
      maxSkew: 1
      whenUnsatisfiable: DoNotSchedule

natsBox:
  enabled: false
