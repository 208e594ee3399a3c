{{- $values := .Values.prometheusRule }}
{{- if $values.enabled }}
{{- $name := include "resay.name" . }}
{{- $here := printf "{namespace=%q, job" .Release.Namespace }}
{{- $text := .Files.Get "files/alerts.yml"
  | replace `{job="resay-` (printf `%s="%s-` $here $name)
  | replace `{job=~"resay-` (printf `%s=~"%s-` $here $name) }}
{{- $rules := list }}
{{- $unknown := $values.without }}
{{- range (first (fromYaml $text).groups).rules }}
{{- $_ := merge .labels (dict "namespace" $.Release.Namespace "release" $.Release.Name) }}
{{- $unknown = without $unknown .alert }}
{{- if not (has .alert $values.without) }}{{ $rules = append $rules . }}{{ end }}
{{- end }}
{{- with $unknown }}
{{- fail (printf "prometheusRule.without has %s; use names from files/alerts.yml" (first .)) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "resay.metadata" (merge (dict "labels" $values.labels) .) | nindent 2 }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        {{- toYaml $rules | nindent 8 }}
{{- end }}
