{{- $name := include "forkd.name" . }}
{{- $node := .Values.node }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}-node
  labels: {{- include "forkd.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "forkd.selector" . | nindent 6 }}
      app.kubernetes.io/component: node
  updateStrategy: {{- toYaml $node.updateStrategy | nindent 4 }}
  # The gateways learn of a new pod before the next one hands its sandboxes over.
  minReadySeconds: 10
  template:
    metadata:
      labels:
        {{- include "forkd.selector" . | nindent 8 }}
        app.kubernetes.io/component: node
      {{- with $node.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "forkd.pod" (list . $node) | nindent 6 }}
      serviceAccountName: {{ $name }}-node
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ int $node.terminationGracePeriodSeconds }}
      # The pause container then reaps the QEMU of a sandbox that was killed.
      shareProcessNamespace: true
      containers:
        - name: forkd
          {{- include "forkd.image" . | nindent 10 }}
          args:
            - serve
            - --listen=:8889
            - --suspend-on-stop
            - --config=/etc/forkd/forkd.toml
            - --token-file=/etc/forkd/token
            {{- if .Values.tls.nodes }}
            - --tls-cert=/etc/forkd/tls/tls.crt
            - --tls-key=/etc/forkd/tls/tls.key
            {{- end }}
          env:
            - name: FORKD_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            # The machine's addresses aren't the pod's, so the daemon must be told of them.
            - name: MACHINE_ADDRESSES
              valueFrom: {fieldRef: {fieldPath: status.hostIPs}}
            - {name: FORKD_PRIVATE_RANGE, value: {{ list "$(MACHINE_ADDRESSES)" (include "forkd.clusterRanges" .) | compact | join "," | quote }}}
            - {name: FORKD_DETECT_CLUSTER_RANGES, value: {{ dig "clusterRanges" "detect" true .Values.AsMap | quote }}}
            # The kubelet makes a host path that all can read. The daemon makes these two private.
            - {name: FORKD_HOME, value: /var/lib/forkd/home}
            - {name: FORKD_CACHE, value: /var/lib/forkd/cache}
            {{- include "forkd.registries" . | trim | nindent 12 }}
            {{- range $key, $value := $node.settings }}
            - name: FORKD_{{ upper $key }}
              {{- if kindIs "slice" $value }}
              value: {{ join "," $value | quote }}
              {{- else }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
              {{- end }}
            {{- end }}
            {{- with $node.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: api, containerPort: 8889}
          # No probe runs a command: on cgroup v2 the daemon must be alone in its cgroup to set limits.
          {{- $health := dict "path" "/healthz" "port" "api" "scheme" (include "forkd.scheme" .Values.tls.nodes | upper) | toJson }}
          startupProbe: {httpGet: {{ $health }}, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 300}
          # A daemon that is killed takes its sandboxes with it, so a busy one gets time.
          readinessProbe: {httpGet: {{ $health }}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          livenessProbe: {httpGet: {{ $health }}, periodSeconds: 30, timeoutSeconds: 30, failureThreshold: 10}
          {{- if $node.drainOnStop }}
          lifecycle:
            preStop:
              exec:
                command:
                  # The other half of the grace period is for suspending what is left.
                  - timeout
                  - {{ div (int $node.terminationGracePeriodSeconds) 2 | quote }}
                  - sh
                  - -c
                  - |
                    export FORKD_URL={{ include "forkd.scheme" .Values.tls.gateway }}://{{ include "forkd.host" . }}:{{ int .Values.gateway.service.port }}
                    export FORKD_TOKEN="`cat /etc/forkd/token`" no_proxy='*' NO_PROXY='*'
                    {{- if .Values.tls.gateway }}
                    export FORKD_CA_FILE=/etc/forkd/tls/ca.crt
                    {{- end }}
                    # An upgrade replaces the gateways meanwhile, and so may cut a drain off.
                    for pause in 0 2 4 8 16; do
                      sleep $pause
                      forkd drain --until-restart "$FORKD_NODE_NAME" && exit
                    done
          {{- end }}
          resources: {{- include "forkd.nodeResources" $node | nindent 12 }}
          securityContext:
            # Only root can give each sandbox a user of its own.
            runAsUser: 0
            {{- if $node.kvmResource }}
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: {{ toJson $node.capabilities }}}
            {{- else }}
            # A mount of /dev/kvm isn't enough: the runtime's device rules would refuse it.
            privileged: true
            {{- end }}
          volumeMounts:
            - {name: files, mountPath: /etc/forkd, readOnly: true}
            - {name: state, mountPath: /var/lib/forkd}
      volumes:
        - name: files
          projected:
            defaultMode: 256 # 0400
            sources: {{- include "forkd.files" (list . .Values.tls.nodes) | nindent 14 }}
        - name: state
          hostPath:
            path: {{ $node.hostPath | default (printf "/var/lib/forkd-%s-%s" .Release.Namespace .Release.Name) | quote }}
            type: DirectoryOrCreate
---
# The gateways read this service's EndpointSlices, and call each pod by its address.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "forkd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- include "forkd.selector" . | nindent 4 }}
    app.kubernetes.io/component: node
  ports:
    - {name: api, port: 8889, targetPort: api}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-nodes
  labels: {{- include "forkd.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "forkd.selector" . | nindent 6 }}
      app.kubernetes.io/component: node
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8889
      from:
        - podSelector:
            matchLabels:
              {{- include "forkd.selector" . | nindent 14 }}
              app.kubernetes.io/component: gateway
        {{- with .Values.networkPolicy.extraPeers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
