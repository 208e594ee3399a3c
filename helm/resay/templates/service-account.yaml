{{- $account := .Values.worker.serviceAccount }}
{{- if $account.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "resay.metadata" (merge (dict "component" "worker" "annotations" $account.annotations) .) | nindent 2 }}
automountServiceAccountToken: false
{{- else if $account.annotations }}
{{- fail "worker.serviceAccount.annotations would not apply; set worker.serviceAccount.create" }}
{{- end }}
