{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "resay.metadata" (merge (dict "component" "dashboard" "labels" .Values.dashboard.labels) .) | nindent 2 }}
data:
  resay.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
