# Resolves to every ready server, so that a client can pick one with room and keep to it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "culvert.name" . }}-servers
  labels: {{- include "culvert.labels" . | nindent 4 }}
spec:
  clusterIP: None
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
