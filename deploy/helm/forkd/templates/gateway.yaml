{{- $name := include "forkd.name" . }}
{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "forkd.labels" . | nindent 4 }}
spec:
  replicas: {{ int $gateway.replicas }}
  selector:
    matchLabels:
      {{- include "forkd.selector" . | nindent 6 }}
      app.kubernetes.io/component: gateway
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "forkd.selector" . | nindent 8 }}
        app.kubernetes.io/component: gateway
      {{- with $gateway.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "forkd.pod" (list . $gateway) | nindent 6 }}
      serviceAccountName: {{ $name }}-gateway
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "forkd.selector" . | nindent 14 }}
              app.kubernetes.io/component: gateway
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: forkd
          {{- include "forkd.image" . | nindent 10 }}
          args:
            - gateway
            - --listen=:8889
            - --config=/etc/forkd/forkd.toml
            - --token-file=/etc/forkd/token
            - --service={{ .Release.Namespace }}/{{ $name }}-nodes
            - --node-timeout={{ $gateway.nodeTimeout }}
            - --registry={{ required "set registry.repository to the HOST/PATH that carries snapshots between nodes" .Values.registry.repository }}
            - --node-tls={{ .Values.tls.nodes }}
            {{- if .Values.tls.nodes }}
            - --node-server-name={{ include "forkd.host" . }}
            {{- end }}
            {{- if .Values.tls.gateway }}
            - --tls-cert=/etc/forkd/tls/tls.crt
            - --tls-key=/etc/forkd/tls/tls.key
            {{- end }}
          env:
            - {name: DOCKER_CONFIG, value: /etc/forkd/docker}
            {{- if .Values.tls.nodes }}
            - {name: FORKD_CA_FILE, value: /etc/forkd/tls/ca.crt}
            {{- end }}
            {{- include "forkd.registries" . | trim | nindent 12 }}
            {{- range $key, $value := pick ($.Values.node.settings | default dict) "log_format" "log_level" "e2b_template" }}
            - {name: FORKD_{{ upper $key }}, value: {{ quote $value }}}
            {{- end }}
            {{- with $gateway.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: api, containerPort: 8889}
          {{- $scheme := include "forkd.scheme" .Values.tls.gateway | upper }}
          readinessProbe: {httpGet: {path: /readyz, port: api, scheme: {{ $scheme }}}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /healthz, port: api, scheme: {{ $scheme }}}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          # Connections keep coming until every proxy has heard that the pod is going.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources: {{- toYaml ($gateway.resources | default dict) | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: files, mountPath: /etc/forkd, readOnly: true}
      volumes:
        - name: files
          projected:
            defaultMode: 288 # 0440
            sources: {{- include "forkd.files" (list . .Values.tls.gateway) | nindent 14 }}
              {{- if or .Values.registry.existingSecret .Values.registry.username }}
              - secret:
                  name: {{ .Values.registry.existingSecret | default (printf "%s-registry" $name) }}
                  items:
                    - {key: .dockerconfigjson, path: docker/config.json}
              {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "forkd.labels" . | nindent 4 }}
  {{- with $gateway.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $gateway.service.type }}
  selector:
    {{- include "forkd.selector" . | nindent 4 }}
    app.kubernetes.io/component: gateway
  ports:
    - {name: api, port: {{ int $gateway.service.port }}, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-gateway
  labels: {{- include "forkd.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "forkd.selector" . | nindent 6 }}
      app.kubernetes.io/component: gateway
