{{- $nodes := deepCopy (.Values.nodeSelector | default dict) }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if not .Values.sim }}
{{- $nodes = merge $nodes (.Values.gpuNodeSelector | default dict) }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .Values.gpus)) }}
{{- end }}
{{- if eq (int .Values.port) (int .Values.metricsPort) }}
{{- fail "port and metricsPort are the same; change one" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "culvert.name" . }}
  labels: {{- include "culvert.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "culvert.selector" . | nindent 6 }}
  updateStrategy: {{ toJson .Values.updateStrategy }}
  template:
    metadata:
      labels: {{- include "culvert.labels" . | nindent 8 }}
      {{- $annotations := dict "checksum/tenants" (sha256sum .Values.tenants) "prometheus.io/scrape" "true" "prometheus.io/port" (toString .Values.metricsPort) }}
      annotations: {{- mergeOverwrite $annotations (.Values.podAnnotations | default dict) | toYaml | nindent 8 }}
    spec:
      nodeSelector: {{ toJson $nodes }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      hostPID: {{ .Values.hostPID }}
      terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
      automountServiceAccountToken: false
      # A Service named culvert would otherwise add variables that look like culvert's own.
      enableServiceLinks: false
      securityContext:
        runAsUser: 0 # so that each tenant's workers can have a user of their own
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The state folder holds caches too, so it only links to the Secret. Unlike a copy or a
        # subPath, a link follows updates. An emptyDir starts out open to all.
        - name: state
          {{- include "culvert.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              chmod 700 /var/lib/culvert
              chmod 755 /run
              mkdir -p /run/culvert
              ln -sf /etc/culvert/secret/key.pem /etc/culvert/secret/tokens /var/lib/culvert/
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/culvert}
            - {name: run, mountPath: /run}
      containers:
        - name: server
          {{- include "culvert.image" . | nindent 10 }}
          command: [culvert, serve]
          args:
            - --listen=unix:/run/culvert/socket
            - --listen=tls://*:{{ .Values.port }}
            - --metrics=*:{{ .Values.metricsPort }}
            - --config=/etc/culvert/config/tenants.ini
            - --state=/var/lib/culvert
            {{- if .Values.sim }}
            - --sim
            {{- end }}
            {{- with .Values.swap }}
            - {{ print "--swap=" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          ports:
            - {name: tls, containerPort: {{ .Values.port }}}
            - {name: metrics, containerPort: {{ .Values.metricsPort }}}
          # These start no worker and log nothing, as a probe of the TLS port would.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          # Patient, since a restart of the container ends every client.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [CHOWN, KILL, SETGID, SETPCAP, SETUID]
          volumeMounts:
            - {name: state, mountPath: /var/lib/culvert}
            - {name: run, mountPath: /run}
            - {name: secret, mountPath: /etc/culvert/secret, readOnly: true}
            - {name: config, mountPath: /etc/culvert/config, readOnly: true}
      volumes:
        - name: state
          emptyDir: {}
        - name: run
          emptyDir: {medium: Memory}
        - name: secret
          secret:
            secretName: {{ quote .Values.secretName }}
            defaultMode: 256 # 0400
            items:
              - {key: key.pem, path: key.pem}
              - {key: tokens, path: tokens}
        - name: config
          configMap:
            name: {{ include "culvert.name" . }}
