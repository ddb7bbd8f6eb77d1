{{/* What the schema cannot say in words that help. */}}
{{- define "outlast.check" -}}
{{- with .Values -}}
{{- $missing := list -}}
{{- if not (trim .image) -}}
{{- $missing = append $missing "image (one with Outlast in it, as in --set image=REGISTRY/NAME:TAG)" -}}
{{- end -}}
{{- if not (trim .runUrl) -}}
{{- $missing = append $missing "runUrl (as in --set runUrl=s3://BUCKET/PREFIX)" -}}
{{- end -}}
{{- if not (or .script .scriptSource) -}}
{{- $missing = append $missing "script (as in --set script=train.py, or --set-file scriptSource=train.py)" -}}
{{- end -}}
{{- if $missing -}}
{{- fail (print "missing values: " (join "; " $missing)) -}}
{{- end -}}

{{- $url := trim .runUrl | lower -}}
{{- $schemes := "^(s3a?|gc?s|az|abfss?)://" -}}
{{- /* Azure's long form has an @, and no secret. */ -}}
{{- $url = regexReplaceAll "^((az|abfss?)://[^/@]*)@[a-z0-9]+[.](dfs|blob)[.]core[.]windows[.]net(/|$)" $url "${1}/" -}}
{{- if regexMatch (print $schemes "([^/]*[@:]|.*[?]|.*(accountkey|sharedaccesssignature)=)") $url -}}
{{- fail "runUrl must not hold credentials, a port or a query; use existingSecret and env" -}}
{{- else if not (regexMatch (print $schemes "[a-z0-9]|^file:///|^/") $url) -}}
{{- fail "runUrl must be s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX, or the absolute path of a folder on a shared volume" -}}
{{- else if regexMatch $schemes $url -}}
{{- $name := regexReplaceAll "(?s)^[^/]*//([^/@]*).*" (trim .runUrl) "${1}" -}}
{{- $isAzure := regexMatch "^(az|abfss?):" $url -}}
{{- if not (regexMatch (ternary "^[a-z0-9][a-z0-9-]{1,61}[a-z0-9]$" "^[A-Za-z0-9][\\w.-]{1,254}$" $isAzure) $name) -}}
{{- fail (printf "runUrl: %q is not a %s name" $name (ternary "container" "bucket" $isAzure)) -}}
{{- end -}}
{{- else -}}
{{- $folder := print (trim .runUrl | trimPrefix "file://") "/" -}}
{{- $mounted := false -}}
{{- range .volumeMounts -}}
{{- $mounted = or $mounted (hasPrefix (print (trimSuffix "/" (toString .mountPath)) "/") $folder) -}}
{{- end -}}
{{- if not $mounted -}}
{{- fail "runUrl is a folder that would be lost with the pod; put it under one of volumeMounts, or use s3://, gs:// or az://" -}}
{{- end -}}
{{- end -}}

{{- if and .scriptSource .scriptConfigMap -}}
{{- fail "give scriptSource or scriptConfigMap, not both" -}}
{{- end -}}
{{- if and (or .scriptSource .scriptConfigMap) (not (regexMatch "^[-._a-zA-Z0-9]*$" .script)) -}}
{{- fail "script names a file in a ConfigMap, so it may have only letters, digits, -, _ and ." -}}
{{- end -}}
{{- if and .serviceAccount.annotations (not .serviceAccount.create) -}}
{{- fail "serviceAccount.annotations needs serviceAccount.create; annotate an existing account yourself" -}}
{{- end -}}
{{- if gt (int .minNodes) (int .maxNodes) -}}
{{- fail "minNodes is more than maxNodes" -}}
{{- end -}}
{{- if lt (int .nodes) (int .minNodes) -}}
{{- fail "nodes is less than minNodes, so the job would never train; to pause it, set suspend=true" -}}
{{- end -}}
{{- if and (eq (int .maxNodes) 1) (gt (int .nodes) 1) -}}
{{- fail "a job with maxNodes=1 takes no spare; raise maxNodes, or set nodes=1" -}}
{{- end -}}
{{- range $name := list "gracePeriod" "openTimeout" -}}
{{- if eq (include "outlast.seconds" (get $.Values $name)) "0" -}}
{{- fail (print $name " must be above zero, as in 30s or 2m") -}}
{{- end -}}
{{- end -}}

{{- if contains " -" .script -}}
{{- fail "script is only a path; its arguments go in args" -}}
{{- end -}}
{{- range $kind := list "limits" "requests" -}}
{{- $asked := dig $kind $.Values.gpuResource $.Values.gpusPerNode $.Values.resources -}}
{{- if ne (int $asked) (int $.Values.gpusPerNode) -}}
{{- fail (print "resources." $kind " asks for other GPUs than gpusPerNode; set only gpusPerNode") -}}
{{- end -}}
{{- end -}}
{{- $volumes := list -}}
{{- range .volumes -}}
{{- $volumes = append $volumes .name -}}
{{- end -}}
{{- range .volumeMounts -}}
{{- if eq (clean (toString .mountPath)) "/dev/shm" -}}
{{- fail "the chart mounts /dev/shm, so leave it out of volumeMounts; use sharedMemory" -}}
{{- else if not (has .name $volumes) -}}
{{- fail (print "volumeMounts names " .name ", which is not in volumes") -}}
{{- end -}}
{{- end -}}

{{- range keys .flags -}}
{{- if not (has (trimPrefix "--" . | replace "_" "-") ($.Files.Lines "files/flags.txt")) -}}
{{- fail (print "flags." . " is not a flag of `outlast run`, spelled in full") -}}
{{- end -}}
{{- end -}}
{{- $owned := dict
  "run-url" "runUrl" "nnodes" "minNodes and maxNodes" "nproc-per-node" "ranksPerNode"
  "shutdown-timeout" "gracePeriod" "open-timeout" "openTimeout" "metrics-port" "metricsPort"
  "metrics-host" "" "local-addr" "" "rdzv-id" "" "on-bad-device" "" "node-error-code" "" -}}
{{- range $flag, $instead := $owned -}}
{{- $given := hasKey $.Values.env (print "OUTLAST_" ($flag | upper | replace "-" "_")) -}}
{{- range keys $.Values.flags -}}
{{- $given = or $given (eq $flag (trimPrefix "--" . | replace "_" "-")) -}}
{{- end -}}
{{- if $given -}}
{{- fail (print "the chart sets --" $flag ", so leave it out of flags and env" (and $instead (print "; use " $instead))) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end }}
