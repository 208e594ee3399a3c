{{- $keda := .Values.worker.keda }}
{{- if $keda.enabled }}
{{- if gt (int $keda.minReplicas) (int $keda.maxReplicas) }}
{{- fail "worker.keda.minReplicas is above maxReplicas; lower it" }}
{{- end }}
{{- $this := merge (dict "component" "worker") . }}
{{- $name := print (include "resay.name" .) "-worker" }}
{{- $url := eq $keda.protocol "http" | ternary "RABBITMQ_MANAGEMENT_URL" "RESAY_AMQP_URL" }}
{{- $perWorker := dict "requests" $keda.requestsPerWorker }}
{{- /* Above 16 teams, a team's queue exists only once it is used, so a pattern must find it. */}}
{{- $teams := omit (.Values.settings.namespaces | default dict) "*" | keys }}
{{- $byPattern := gt (len $teams) 16 }}
{{- if and $byPattern (ne $keda.protocol "http") }}
{{- fail "worker.keda.protocol must be http with over 16 named namespaces" }}
{{- end }}
{{- range $provider, $settings := include "resay.providers" . | fromJson }}
{{- $each := $settings.concurrency | default 64 }}
{{- $all := int $each }}
{{- range $settings.endpoints }}{{ $all = add $all (.concurrency | default $each) }}{{ end }}
{{- $_ := set $perWorker (print "dispatch." $provider) $all }}
{{- range $team := $byPattern | ternary list $teams }}
{{- $name := regexMatch "^[A-Za-z0-9_.-]{1,64}$" $team | ternary $team (print ":" (sha256sum $team | trunc 16)) }}
{{- $_ := set $perWorker (print "dispatch." $provider "@" $name) $all }}
{{- end }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "resay.metadata" $this | nindent 2 }}
spec:
  secretTargetRef:
    - parameter: host
      {{- include "resay.secretRef" (list . $url) | nindent 6 }}
    {{- with $keda.ca.name }}
    - {parameter: ca, name: {{ quote . }}, key: {{ quote $keda.ca.key }}}
    - {parameter: tls, name: {{ $name }}-keda, key: tls}
---
# KEDA uses an authority only with this switch, which it reads from a Secret.
apiVersion: v1
kind: Secret
metadata:
  {{- include "resay.metadata" (merge (dict "component" "worker-keda") $) | nindent 2 }}
stringData: {tls: enable}
    {{- end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "resay.metadata" $this | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ $keda.minReplicas }}
  maxReplicaCount: {{ $keda.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ $keda.scaleDownAfterSeconds }}
  triggers:
    {{- range $queue, $messages := $perWorker }}
    - type: rabbitmq
      authenticationRef: {name: {{ $name }}}
      metadata:
        protocol: {{ $keda.protocol }}
        {{- $queueName := print $.Values.settings.prefix "." $queue }}
        {{- if and $byPattern (ne $queue "requests") }}
        queueName: {{ print "^" (regexQuoteMeta $queueName) "(@.+)?$" | quote }}
        useRegex: "true"
        operation: sum
        pageSize: "500"
        {{- else }}
        queueName: {{ quote $queueName }}
        {{- end }}
        mode: QueueLength
        value: {{ int $messages | quote }}
        {{- if eq $keda.protocol "http" }}
        excludeUnacknowledged: "false"
        {{- end }}
    {{- end }}
{{- end }}
