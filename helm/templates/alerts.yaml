{{/*
How much a counter has grown. increase() would miss what happens as it moves to a new coordinator, and
without the look back, each gap between two coordinators would start an alert's wait anew.
*/}}
{{- define "outlast.growth" -}}
sum by (namespace, job) (max by (namespace, job, cause) (last_over_time({{ .series }}[10m])) - min by (namespace, job, cause) (min_over_time({{ .series }}[{{ .window }}])))
{{- end }}

{{- if .Values.alerts.enabled }}
{{- $alerts := .Values.alerts }}
{{- $run := printf "namespace=%q, job=%q" .Release.Namespace .Release.Name }}
{{- $kubeJob := printf "namespace=%q, job_name=%q" .Release.Namespace (include "outlast.job" .) }}
{{- $max := "max by (namespace, job)" }}
{{- $stale := include "outlast.seconds" $alerts.checkpointStaleAfter }}
{{- $useful := include "outlast.growth" (dict "series" (printf "outlast_useful_seconds_total{%s}" $run) "window" "1h") }}
{{- $lost := include "outlast.growth" (dict "series" (printf "outlast_lost_seconds_total{%s}" $run) "window" "1h") }}
{{- $goodput := include "outlast.text" $alerts.leastGoodput | replace "%" " / 100" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels:
    {{- include "outlast.labels" . | nindent 4 }}
    {{- include "outlast.texts" $alerts.labels | indent 4 }}
spec:
  groups:
    - name: outlast
      rules:
        - alert: OutlastStalled
          expr: |
            time() - {{ $max }} (outlast_step_timestamp_seconds{ {{- $run -}} }) > {{ include "outlast.seconds" $alerts.stalledAfter }}
            unless on (namespace, job) outlast_state{ {{- $run }}, state=~"waiting|ending"} == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ printf "%s has done no step for over %v." .Release.Name $alerts.stalledAfter | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlaststalled" | quote }}

        # The last line leaves out a run that has only just been resumed from an old checkpoint.
        - alert: OutlastCheckpointStale
          expr: |
            time() - {{ $max }} (last_over_time(outlast_checkpoint_timestamp_seconds{ {{- $run -}} }[4m])) > {{ $stale }}
            and {{ $max }} (last_over_time(outlast_step{ {{- $run -}} }[4m]))
              > {{ $max }} (last_over_time(outlast_checkpoint_step{ {{- $run -}} }[4m]))
            and {{ $max }} (last_over_time(outlast_checkpoint_step{ {{- $run -}} }[5m] offset {{ $stale }}s))
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s has saved nothing for over %v." .Release.Name $alerts.checkpointStaleAfter | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlastcheckpointstale" | quote }}

        - alert: OutlastCrashLoop
          expr: |
            {{ include "outlast.growth" (dict "series" (printf "outlast_faults_total{%s, cause=~\"crash|hang|oom|diverged\"}" $run) "window" "15m") }}
            >= {{ int $alerts.crashesIn15m }}
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s has had {{ $value }} crashes, hangs, OOMs or diverged ranks in 15 minutes." .Release.Name | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlastcrashloop" | quote }}

        - alert: OutlastRepeatedNaN
          expr: |
            {{ include "outlast.growth" (dict "series" (printf "outlast_faults_total{%s, cause=~\"nan|spike\"}" $run) "window" "1h") }}
            >= {{ int $alerts.nansInAnHour }}
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s has had {{ $value }} NaNs or loss spikes in an hour." .Release.Name | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlastrepeatednan" | quote }}

        - alert: OutlastNaNWeights
          expr: |
            {{ $max }} (outlast_nan_weights{ {{- $run -}} }) == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ printf "%s is training on weights that hold NaN." .Release.Name | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlastnanweights" | quote }}

        - alert: OutlastTooFewNodes
          expr: |
            {{ $max }} (outlast_nodes{ {{- $run -}} }) < {{ or $alerts.leastNodes .Values.minNodes | int }}
            or {{ $max }} (outlast_state{ {{- $run }}, state="waiting"}) == 1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s has had too few nodes for 10 minutes." .Release.Name | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlasttoofewnodes" | quote }}

        # Not before there is half an hour to judge by, since start-up is lost time too.
        - alert: OutlastLowGoodput
          expr: |
            {{ $useful }}
            / ({{ $useful }}
              + {{ $lost }} > 1800)
            < {{ $goodput }}
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s has put only {{ $value | humanizePercentage }} of the last hour to use." .Release.Name | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlastlowgoodput" | quote }}

        # With no pod, only kube-state-metrics can tell a run that is lost from one that has finished.
        - alert: OutlastNoCoordinator
          expr: |
            max by (namespace) (up{ {{- $run -}} } or kube_job_status_active{ {{- $kubeJob -}} } > 0)
            unless on (namespace) outlast_step{ {{- $run -}} }
          for: 15m
          labels: {severity: critical, job: {{ .Release.Name | quote }}}
          annotations:
            summary: {{ printf "%s should be running, and has had no coordinator for 15 minutes." .Release.Name | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlastnocoordinator" | quote }}

        - alert: OutlastFailed
          expr: |
            max by (namespace) (kube_job_failed{ {{- $kubeJob }}, condition="true"}) == 1
          labels: {severity: critical, job: {{ .Release.Name | quote }}}
          annotations:
            summary: {{ printf "%s has given up, or has refused its settings." .Release.Name | quote }}
            runbook_url: {{ print $alerts.runbookUrl "#outlastfailed" | quote }}
{{- end }}
