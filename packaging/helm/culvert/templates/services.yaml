# Resolves to every server, so that a client can pick one with room and keep to it. One that is draining
# is not ready, but its jobs' later processes must still find it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "culvert.name" . }}-servers
  labels: {{- include "culvert.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "culvert.selector" . | nindent 4 }}
  ports:
    - {name: tls, port: {{ .Values.port }}, targetPort: tls}
    - {name: metrics, port: {{ .Values.metricsPort }}, targetPort: metrics}
---
# One address, for any server. All the connections of a client must reach the same one.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "culvert.name" . }}
  labels: {{- include "culvert.labels" . | nindent 4 }}
spec:
  sessionAffinity: ClientIP
  sessionAffinityConfig:
    clientIP:
      timeoutSeconds: 86400
  selector: {{- include "culvert.selector" . | nindent 4 }}
  ports:
    - {name: tls, port: {{ .Values.port }}, targetPort: tls}
