{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- range $component := include "resay.components" . | splitList " " }}
{{- $this := merge (dict "component" $component) $ }}
{{- $from := $policy.metricsFrom }}
{{- if eq $component "gateway" }}{{ $from = concat $from $policy.gatewayFrom }}{{ end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "resay.metadata" $this | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "resay.selector" $this | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- /* A rule with an empty `from` would let everyone in. */}}
  {{- with $from }}
  ingress:
    - ports: [{port: http}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  {{- with $policy.egress }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
