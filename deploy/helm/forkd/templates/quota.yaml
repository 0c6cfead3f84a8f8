{{- $class := .Values.node.priorityClassName | default "" }}
{{- if hasPrefix "system-" $class }}
# Some clusters, such as GKE's, admit a pod of a system class only where a quota names that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "forkd.name" . }}-node
  labels: {{- include "forkd.labels" . | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote $class }}]}
{{- end }}
