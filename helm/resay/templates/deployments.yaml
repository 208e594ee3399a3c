{{- range $component := include "resay.components" . | splitList " " }}
{{- $isWorker := eq $component "worker" }}
{{- $this := merge (dict "component" $component "port" ($isWorker | ternary 9464 8080)) $ }}
{{- $values := get $.Values $component }}
{{- $image := $.Values.image }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "resay.metadata" $this | nindent 2 }}
spec:
  {{- if not (or $values.keda $values.autoscaling).enabled }}
  replicas: {{ $values.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "resay.selector" $this | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "resay.labels" (merge (dict "labels" $values.podLabels) $this) | nindent 8 }}
      annotations:
        checksum/settings: {{ include "resay.settings" $ | sha256sum | quote }}
        {{- with merge dict $values.podAnnotations $.Values.commonAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # A Service called resay-gateway would set RESAY_GATEWAY_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      {{- $account := and $isWorker $.Values.worker.serviceAccount.create | ternary (print (include "resay.name" $) "-worker") "" }}
      {{- with $account | default $.Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ ceil $.Values.settings.drain_s | add 30 }}
      {{- with $values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- $forPod := dict "runAsNonRoot" true "seccompProfile" (dict "type" "RuntimeDefault") }}
      {{- with $.Values.user }}{{ $_ := merge $forPod (dict "runAsUser" (int .) "runAsGroup" (int .)) }}{{ end }}
      securityContext:
        {{- mergeOverwrite $forPod $values.podSecurityContext | toYaml | nindent 8 }}
      {{- with $image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      containers:
        - name: {{ $component }}
          {{- if $image.digest }}
          image: "{{ $image.repository }}@{{ $image.digest }}"
          {{- else }}
          image: "{{ $image.repository }}:{{ $image.tag | default $.Chart.AppVersion }}"
          {{- end }}
          imagePullPolicy: {{ $image.pullPolicy }}
          args: [{{ $component }}]
          env:
            {{- include "resay.env" $this | nindent 12 }}
          {{- with $values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ $this.port }}}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, and blind to outages: a restart throws paid calls away.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          {{- if not $isWorker }}
          # Keep listening until the Service has stopped sending connections here.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          {{- end }}
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          {{- $forContainer := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
          securityContext:
            {{- mergeOverwrite $forContainer $values.securityContext | toYaml | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/resay, readOnly: true}
            - {name: tmp, mountPath: /tmp} # for commands run with kubectl exec
            {{- if and $isWorker $.Values.secrets.keyFiles }}
            - {name: keys, mountPath: /etc/resay-keys, readOnly: true}
            {{- end }}
            {{- with concat $.Values.extraVolumeMounts $values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
        {{- with $values.extraContainers }}{{ toYaml . | nindent 8 }}{{ end }}
      volumes:
        - name: settings
          configMap: {name: {{ include "resay.name" $ }}}
        - {name: tmp, emptyDir: {}}
        {{- if and $isWorker $.Values.secrets.keyFiles }}
        - {name: keys, secret: {secretName: {{ $.Values.secrets.keyFiles | quote }}}}
        {{- end }}
        {{- with concat $.Values.extraVolumes $values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "resay.selector" $this | nindent 14 }}
      {{- range $field, $value := pick $values "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
{{- end }}
