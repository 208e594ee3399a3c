{{- range $component := include "resay.components" . | splitList " " }}
{{- $this := merge (dict "component" $component) $ }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "resay.metadata" $this | nindent 2 }}
spec:
  maxUnavailable: {{ (get $.Values $component).maxUnavailable }}
  # Else an outage of the broker, in which no worker is ready, would block every node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "resay.selector" $this | nindent 6 }}
{{- end }}
