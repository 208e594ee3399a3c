{{/* Short enough for the longest suffix. */}}
{{- define "resay.name" -}}
{{- $name := contains "resay" .Release.Name | ternary .Release.Name (print .Release.Name "-resay") -}}
{{- $name | trunc 53 | trimSuffix "-" -}}
{{- end }}

{{- define "resay.selector" -}}
app.kubernetes.io/name: resay
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* Takes the root, with `component` and `labels` merged in where a resource has them. */}}
{{- define "resay.metadata" -}}
name: {{ include "resay.name" . }}{{ with .component }}-{{ . }}{{ end }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "resay.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
  {{- with .labels }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "resay.components" -}}
worker{{ if .Values.gateway.enabled }} gateway{{ end }}
{{- end }}

{{/* Every provider's settings, as JSON, with the two that always exist. */}}
{{- define "resay.providers" -}}
{{- $known := dict "openai" (dict "api_key_env" "OPENAI_API_KEY") "anthropic" (dict "api_key_env" "ANTHROPIC_API_KEY") -}}
{{- mergeOverwrite $known (.Values.settings.providers | default dict) | toJson -}}
{{- end }}

{{/* Takes the root and a variable's name. Gives the Secret and the key that hold it. */}}
{{- define "resay.secretRef" -}}
{{- $secrets := (first .).Values.secrets -}}
{{- $place := get ($secrets.elsewhere | default dict) (last .) | default dict -}}
name: {{ $place.name | default $secrets.name | quote }}
key: {{ $place.key | default (last .) | quote }}
{{- end }}

{{/* Not toToml, which can write 64 as 64.0. resay refuses that for a whole number. */}}
{{- define "resay.toml" -}}
{{- range $name, $value := .table }}
{{- if not (or (kindIs "map" $value) (kindIs "invalid" $value)) }}
{{ $name }} = {{ toRawJson $value }}
{{- end }}
{{- end }}
{{- range $name, $value := .table }}
{{- if kindIs "map" $value }}
{{- $path := append $.path (toRawJson $name) }}
[{{ join "." $path }}]
{{- include "resay.toml" (dict "table" $value "path" $path) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "resay.settings" -}}
{{- include "resay.toml" (dict "table" .Values.settings "path" list) | trim -}}
{{- end }}
