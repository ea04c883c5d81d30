apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "culvert.name" . }}
  labels: {{- include "culvert.labels" . | nindent 4 }}
data:
  tenants.ini: {{ .Values.tenants | toJson }}
