{{- $ingress := .Values.gateway.ingress }}
{{- if and .Values.gateway.enabled $ingress.enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "resay.metadata" (merge (dict "component" "gateway" "annotations" $ingress.annotations) .) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - hosts: [{{ quote $ingress.host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ required "gateway.ingress.host is missing; add it" $ingress.host | quote }}
      http:
        # Not /, because /metrics is on the same port and needs no key.
        paths:
          {{- range list "/v1" "/v1alpha" "/v1beta" "/v1beta1" "/v2" "/model" "/openai" "/upload" "/ns" "/mode" "/fallbacks" "/run" "/sample" "/within" }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "resay.name" $ }}-gateway
                port: {name: http}
          {{- end }}
{{- end }}
