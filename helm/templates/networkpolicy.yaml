{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "outlast.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "outlast.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Agents, gloo and NCCL listen on ports that the kernel picks. Only the agents ask who is calling.
    - from:
        - podSelector:
            matchLabels: {{- include "outlast.selector" . | nindent 14 }}
    - ports:
        - {port: {{ int .Values.metricsPort }}, protocol: TCP}
      {{- with .Values.networkPolicy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
{{- end }}
