apiVersion: v2
name: outlast
description: One PyTorch training run under Outlast, as an elastic Job
type: application
version: 0.2.0
appVersion: 0.2.0
# For a Job's successPolicy.
kubeVersion: ">=1.31.0-0"
