# trialflow's own image, which you build from deploy/Dockerfile.
image:
  repository: ''
  # The default is the chart's appVersion. It may end in @sha256:DIGEST.
  tag: ''
  pullPolicy: IfNotPresent
  # Names of Secrets. Those of sandboxes go in sandboxes.podTemplate.
  pullSecrets: []

# For a first try: runs Temporal's development server and an S3 server, in place of `temporal` and `store` below.
# Each is one pod on one volume, and that Temporal trusts whoever reaches it.
selfContained:
  enabled: false
  temporalImage: temporalio/temporal:1.8.3
  storeImage: chrislusf/seaweedfs:4.18
  # Of each of the two volumes.
  size: 10Gi
  resources:
    requests: { cpu: 100m, memory: 256Mi }

temporal:
  # HOST:PORT
  address: ''
  namespace: default
  # Deployments in one Temporal namespace need one each.
  taskQueue: trialflow
  tls: false
  # A Secret whose keys are the SDK's variables, such as TEMPORAL_API_KEY, or TEMPORAL_TLS_CLIENT_CERT_DATA,
  # TEMPORAL_TLS_CLIENT_KEY_DATA and TEMPORAL_TLS_SERVER_CA_CERT_DATA.
  existingSecret: ''

store:
  # s3://BUCKET/PREFIX, or a folder that every pod shares through `volumes`.
  url: ''
  region: ''
  # For a server other than AWS's.
  endpoint: ''
  # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. With a cloud's workload identity, annotate the service
  # accounts instead.
  existingSecret: ''

# What callers must present. Without a Secret of yours, one is generated at install and kept over upgrades.
# That takes a look at the cluster, so give your own if you use `helm template` or Argo CD.
token:
  existingSecret: ''
  key: token

# Keys that workers may send to policy endpoints:
#   - { url: https://api.example.com/v1, secret: policy, key: api-key }
policyKeys: []

tasks:
  # Whoever has the token can then build and run any image.
  upload: true
  # A volume of task folders, which gateways mount: { persistentVolumeClaim: { claimName: tasks } }
  volume: {}
  subPath: ''

# Agent programs, which each worker installs before it starts.
agents:
  # Bundled ones, as NAME or NAME@VERSION.
  install: []
  # Entries of your own, by name: { mine: { npm: my-agent, version: 1.2.3, command: ... } }
  entries: {}

# For tasks with a Dockerfile. Without a registry, only tasks with a docker_image run.
builds:
  # Where built images go, such as registry.example.com/team. The nodes must be able to pull from it.
  registry: ''
  # A Secret of type kubernetes.io/dockerconfigjson, with the logins for pushing and for base images.
  registrySecret: ''
  # Your BuildKit, such as tcp://buildkitd.build:1234.
  address: ''
  # A Secret with ca.crt, tls.crt and tls.key, for a BuildKit that wants a client certificate.
  tlsSecret: ''
  # Runs a BuildKit for you, in place of those two. Its pod is privileged, which the release's namespace must allow.
  builder:
    enabled: false
    image: moby/buildkit:v0.32.2
    # Its buildkitd.toml, as for a mirror or a registry without TLS.
    config: ''
    resources:
      requests: { cpu: 250m, memory: 512Mi }

sandboxes:
  # An existing namespace that allows Pod Security `baseline`. The default is the release's.
  namespace: ''
  # The metadata and spec of every sandbox's pod. A container named `sandbox` is merged with trialflow's.
  podTemplate: {}
  # The `hard` limits of a ResourceQuota, such as { pods: 500, requests.cpu: 1000 }. Trials beyond it wait.
  # One on CPU or memory needs default resources in the template, and one on storage needs `namespace`.
  quota: {}

networkPolicy:
  enabled: true
  # Sandboxes that have a network can reach DNS, and every address outside these.
  blockedIPv4: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, 169.254.0.0/16]
  blockedIPv6: ['fc00::/7', 'fe80::/10']
  # More egress rules for them, as for a package mirror.
  extraEgress: []

gateway:
  # Null leaves it to an autoscaler.
  replicas: 2
  # Keeps gateways on this tag while the workers are upgraded.
  imageTag: ''
  # More flags of `trialflow serve`, such as time limits.
  args: []
  service:
    type: ClusterIP
    port: 11000
    annotations: {}
  # How long a stopping gateway goes on serving, while load balancers learn of it.
  stopDelaySeconds: 5
  resources:
    requests: { cpu: 100m, memory: 256Mi }
  env: []
  serviceAccountAnnotations: {}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ''

worker:
  # Null leaves it to an autoscaler, or to `kubectl scale`.
  replicas: 1
  # The trials that each worker runs at once.
  slots: 32
  # More flags of `trialflow worker`, such as --allow-env.
  args: []
  # The longest that a worker which is scaled away may take to finish its trials. An upgrade does not wait for it.
  drainSeconds: 14400
  # Of the data directory. A StatefulSet cannot change it later.
  size: 20Gi
  resources:
    requests: { cpu: 250m, memory: 768Mi }
  env: []
  serviceAccountAnnotations: {}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ''

# How long a trial waits for a worker that has gone. It must cover moving the worker's volume to another node.
hostGraceSeconds: 600

# Of every volume. The default is the cluster's.
storageClass: ''

metrics:
  # Needs the Prometheus Operator. Without it, workers have prometheus.io annotations, and gateways want the token.
  podMonitor:
    enabled: false
    labels: {}

logLevel: info
# Use "::" in an IPv6 cluster.
listenAddress: 0.0.0.0

# For both gateways and workers, as for a tool registry or tokenizers.
volumes: []
volumeMounts: []

# On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Otherwise every start changes the modes of a worker's copies of tasks.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
