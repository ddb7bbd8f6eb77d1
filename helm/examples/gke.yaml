# Spot GPUs on GKE, saving to Cloud Storage through workload identity. Fill in the words in capitals.
image: REGISTRY/train:1
script: train.py
runUrl: gs://BUCKET/run-1
nodes: 4
gpusPerNode: 1
resources:
  requests: {cpu: 6}
  limits: {memory: 24Gi}

nodeSelector:
  cloud.google.com/gke-spot: "true"
tolerations:
  - {key: cloud.google.com/gke-spot, operator: Equal, value: "true", effect: NoSchedule}
# All that a pod gets by default, so it is the regular saves that count.
gracePeriod: 15s
flags:
  save-interval: 2m

# The account needs roles/storage.objectUser on the bucket.
serviceAccount:
  annotations:
    iam.gke.io/gcp-service-account: ACCOUNT@PROJECT.iam.gserviceaccount.com
