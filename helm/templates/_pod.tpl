{{- define "outlast.pod" -}}
{{- $root := .root -}}
{{- $job := .job -}}
{{- $configMap := include "outlast.scriptConfigMap" $root -}}
{{- with $root.Values -}}
metadata:
  labels:
    {{- include "outlast.selector" $root | nindent 4 }}
    {{- include "outlast.texts" (omit .podLabels "app.kubernetes.io/name" "app.kubernetes.io/instance") | indent 4 }}
  {{- with .podAnnotations }}
  annotations: {{- include "outlast.texts" . | indent 4 }}
  {{- end }}
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: {{ include "outlast.seconds" .gracePeriod }}
  serviceAccountName: {{ include "outlast.serviceAccount" $root | quote }}
  automountServiceAccountToken: false
  # A Service named outlast-metrics would otherwise set OUTLAST_METRICS_PORT.
  enableServiceLinks: false
  securityContext: {{ toJson .podSecurityContext }}
  {{- range $name := list "imagePullSecrets" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- with get $root.Values $name }}
  {{ $name }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with .nodeSelector }}
  nodeSelector: {{- include "outlast.texts" . | indent 4 }}
  {{- end }}
  tolerations:
    {{- range .tolerations }}
    - {{ toJson . }}
    {{- end }}
    {{- if .gpusPerNode }}
    - {key: {{ .gpuResource | quote }}, operator: Exists, effect: NoSchedule}
    {{- end }}
    {{- range list "unreachable" "not-ready" }}
    - key: node.kubernetes.io/{{ . }}
      operator: Exists
      effect: NoExecute
      tolerationSeconds: {{ include "outlast.seconds" $root.Values.lostNodeToleration }}
    {{- end }}
  containers:
    - name: outlast
      image: {{ trim .image | quote }}
      imagePullPolicy: {{ .imagePullPolicy }}
      command: [outlast, run]
      args:
        {{- range $name, $value := .flags }}
        {{- $flag := print "--" (trimPrefix "--" $name) }}
        {{- if not (has (toString $value) (list "true" "false")) }}
        - {{ include "outlast.literal" (print $flag "=" (include "outlast.text" $value)) }}
        {{- else if eq (toString $value) "true" }}
        - {{ $flag | quote }}
        {{- end }}
        {{- end }}
        - "--"
        - {{ include "outlast.literal" (print (and $configMap "/opt/script/") (.script | default "train.py")) }}
        {{- range .args }}
        - {{ include "outlast.literal" . }}
        {{- end }}
      env:
        - name: OUTLAST_RUN_URL
          value: {{ include "outlast.literal" (trim .runUrl) }}
        - name: OUTLAST_NNODES
          value: "{{ int .minNodes }}:{{ int .maxNodes }}"
        - name: OUTLAST_NPROC_PER_NODE
          value: "{{ or .ranksPerNode .gpusPerNode 1 | int }}"
        # Keeps these pods apart from those of a Job that is being replaced.
        - name: OUTLAST_RDZV_ID
          value: {{ $job | quote }}
        - name: OUTLAST_OPEN_TIMEOUT
          value: "{{ include "outlast.seconds" .openTimeout }}s"
        - name: OUTLAST_SHUTDOWN_TIMEOUT
          value: "{{ include "outlast.seconds" .gracePeriod }}s"
        {{- if and .gpusPerNode (hasPrefix "nvidia.com/" .gpuResource) }}
        # Without its GPUs, the script would train on the CPU.
        - name: OUTLAST_MIN_GPUS
          value: "{{ int .gpusPerNode }}"
        {{- else if not (or .gpusPerNode (hasKey .env "NVIDIA_VISIBLE_DEVICES")) }}
        # A CUDA base image asks for all of the node's GPUs.
        - name: NVIDIA_VISIBLE_DEVICES
          value: void
        {{- end }}
        # No rule of the Job names this code, so it only counts toward backoffLimitPerIndex.
        - name: OUTLAST_NODE_ERROR_CODE
          value: "69"
        # A new pod might get the same GPU.
        - name: OUTLAST_ON_BAD_DEVICE
          value: stay
        - name: OUTLAST_LOCAL_ADDR
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        - name: OUTLAST_METRICS_HOST
          valueFrom: {fieldRef: {fieldPath: status.podIP}}
        - name: OUTLAST_METRICS_PORT
          value: "{{ int .metricsPort }}"
        {{- range $name, $value := .env }}
        - name: {{ $name | quote }}
          {{- if kindIs "map" $value }}
          valueFrom: {{ toJson $value.valueFrom }}
          {{- else }}
          value: {{ include "outlast.literal" $value }}
          {{- end }}
        {{- end }}
      {{- with .existingSecret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      ports:
        - {name: metrics, containerPort: {{ int .metricsPort }}}
      # Both are answered by the agent's own threads, whatever the ranks and storage are doing.
      livenessProbe:
        httpGet: {path: /healthz, port: metrics}
        periodSeconds: 20
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: metrics}
        periodSeconds: 10
        timeoutSeconds: 5
      {{- $gpus := dict }}
      {{- if .gpusPerNode }}
      {{- $gpus = dict "limits" (dict .gpuResource (int .gpusPerNode)) }}
      {{- end }}
      resources: {{ mergeOverwrite (deepCopy .resources) $gpus | toJson }}
      securityContext: {{ toJson .securityContext }}
      terminationMessagePolicy: FallbackToLogsOnError
      volumeMounts:
        - {name: outlast-shm, mountPath: /dev/shm}
        {{- if $configMap }}
        - {name: outlast-script, mountPath: /opt/script, readOnly: true}
        {{- end }}
        {{- range .volumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - name: outlast-shm
      emptyDir: {medium: Memory, sizeLimit: {{ trimSuffix "B" .sharedMemory }}}
    {{- if $configMap }}
    - name: outlast-script
      configMap: {name: {{ quote $configMap }}}
    {{- end }}
    {{- range .volumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
