# Spot GPUs on AKS, saving to Blob Storage through workload identity. Fill in the words in capitals.
image: REGISTRY/train:1
script: train.py
runUrl: abfss://CONTAINER@ACCOUNT.dfs.core.windows.net/run-1
nodes: 4
gpusPerNode: 1
resources:
  requests: {cpu: 6}
  limits: {memory: 48Gi}

nodeSelector:
  kubernetes.azure.com/scalesetpriority: spot
tolerations:
  - {key: kubernetes.azure.com/scalesetpriority, operator: Equal, value: spot, effect: NoSchedule}
  - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
# Azure gives about 30 seconds, and may send no SIGTERM, so the agent asks for the notice itself.
gracePeriod: 25s
flags:
  preemption-notice: azure
  save-interval: 2m

# The identity needs the role Storage Blob Data Contributor on the container.
serviceAccount:
  annotations:
    azure.workload.identity/client-id: CLIENT_ID
podLabels:
  azure.workload.identity/use: "true"
