# An image with Outlast in it. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# s3://bucket/prefix, gs://bucket/prefix, az://container/prefix, or a folder on a volume that all pods
# share. Required.
runUrl: ""

# The script's path in the image, or its name in the ConfigMap. Required without scriptSource.
script: ""
# The script's text, as from --set-file scriptSource=train.py.
scriptSource: ""
# The name of an existing ConfigMap that holds the script and its modules.
scriptConfigMap: ""
# Here and in env, quote what YAML would read as something else, such as "3.10", "010", "no" and "off".
args: []
# Further flags of `outlast run`, such as {protect: true, save-every: 50, save-interval: 5m}.
flags: {}

# How many pods to run. A change of this, or of suspend, keeps the Job.
nodes: 1
suspend: false
# With fewer than minNodes the job saves and waits. Pods beyond maxNodes are warm spares.
minNodes: 1
maxNodes: 64
gpusPerNode: 1
gpuResource: nvidia.com/gpu
# 0 is one for each GPU, or one if there is none.
ranksPerNode: 0
# Snapshots of a sharded model count toward the memory limit. With room for 4 times a pod's share of the state,
# a lost node costs a few steps. With room for it once, only a killed rank does. See docs/guides/large-models.md.
resources: {}
# /dev/shm. It holds the batches of a data loader's workers, and counts toward the memory limit.
sharedMemory: 8Gi

# From SIGTERM to SIGKILL. Set it to no more than the node really gives.
gracePeriod: 30s
# How long a pod stays bound to a node that does not answer.
lostNodeToleration: 15s
# How long a new pod waits for storage to answer, or for the Job that it replaces to end.
openTimeout: 30m
# How often one pod may have an error of its own, or be killed unannounced, before it is no longer replaced.
backoffLimitPerIndex: 20
ttlAfterFinished: ""

# By name. A value is text, or {valueFrom: ...} as in a pod.
env: {}
# A Secret whose keys all become variables, such as AWS_SECRET_ACCESS_KEY or AZURE_STORAGE_SAS_TOKEN.
existingSecret: ""
serviceAccount:
  # If false, name is an existing one.
  create: true
  name: ""
  annotations: {}
volumes: []
volumeMounts: []

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
runtimeClassName: ""

# Together these meet the "restricted" Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]

networkPolicy:
  enabled: true
  # Who may reach the metrics port, as in a NetworkPolicy's `from`. Empty is anyone.
  metricsFrom: []

metricsPort: 9477

podMonitor:
  enabled: false
  # Those that your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 15s

alerts:
  enabled: false
  labels: {}
  # Where you serve docs/runbook.md.
  runbookUrl: docs/runbook.md
  stalledAfter: 15m
  checkpointStaleAfter: 1h
  crashesIn15m: 3
  nansInAnHour: 4
  # 0 is minNodes.
  leastNodes: 0
  leastGoodput: 0.8

dashboard:
  # One dashboard serves all runs, so enable it in one release.
  enabled: false
  labels:
    grafana_dashboard: "1"
