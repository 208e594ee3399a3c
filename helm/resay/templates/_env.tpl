{{/* The variables that a component takes from Secrets, as JSON: each one's name, and if it is optional. */}}
{{- define "resay.secretVariables" -}}
{{- $settings := .Values.settings -}}
{{- $optional := dict "RESAY_AMQP_URL" false "RESAY_REDIS_URL" false "RESAY_BUCKET_URL" true -}}
{{- range include "resay.providers" . | fromJson -}}
  {{- if or (eq $.component "worker") .pass_through -}}
    {{- range prepend (.endpoints | default list) . -}}
      {{- with .api_key_env -}}
        {{- $_ := set $optional . (has . (list "OPENAI_API_KEY" "ANTHROPIC_API_KEY" "GEMINI_API_KEY")) -}}
      {{- end -}}
      {{- range .headers_env -}}
        {{- $_ := set $optional . false -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- if eq .component "gateway" -}}
  {{- $_ := set $optional "RESAY_GATEWAY_KEY" (or $settings.gateway_keys $settings.gateway_allow_anyone | empty | not) -}}
  {{- range $settings.gateway_keys -}}
    {{- $_ := set $optional .key_env false -}}
  {{- end -}}
{{- end -}}
{{- toJson $optional -}}
{{- end }}

{{- define "resay.env" -}}
{{- $listener := eq .component "worker" | ternary "METRICS" "GATEWAY" -}}
- {name: RESAY_CONFIG, value: /etc/resay/resay.toml}
- {name: RESAY_{{ $listener }}_HOST, value: 0.0.0.0}
- {name: RESAY_{{ $listener }}_PORT, value: {{ .port | quote }}}
{{- range $variable, $optional := include "resay.secretVariables" . | fromJson }}
- name: {{ $variable | quote }}
  valueFrom:
    secretKeyRef:
      {{- include "resay.secretRef" (list $ $variable) | nindent 6 }}
      optional: {{ $optional }}
{{- end }}
{{- with .Values.tracing.endpoint }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote . }}}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote $.Values.tracing.sampleRatio }}}
{{- end }}
{{- with (get .Values .component).extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}
