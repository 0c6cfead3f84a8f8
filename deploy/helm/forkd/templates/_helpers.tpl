{{/* The gateway's service has this name, and everything else starts with it. */}}
{{- define "forkd.name" -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,44}$" .Release.Name) -}}
{{- fail (printf "the release's name, %s, becomes a service's: give up to 45 letters, digits and hyphens, with a letter first" .Release.Name) -}}
{{- end -}}
{{- contains "forkd" .Release.Name | ternary .Release.Name (printf "%s-forkd" .Release.Name) -}}
{{- end -}}

{{- define "forkd.host" -}}
{{- include "forkd.name" . }}.{{ .Release.Namespace }}.svc
{{- end -}}

{{- define "forkd.scheme" -}}
{{- ternary "https" "http" . -}}
{{- end -}}

{{/* Pods get only these: a label that changed with the chart's version would restart every node. */}}
{{- define "forkd.selector" -}}
app.kubernetes.io/name: forkd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "forkd.labels" -}}
{{ include "forkd.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end -}}

{{- define "forkd.tokensSecret" -}}
{{- .Values.tokens.existingSecret | default (printf "%s-tokens" (include "forkd.name" .)) -}}
{{- end -}}

{{- define "forkd.tlsSecret" -}}
{{- .Values.tls.existingSecret | default (printf "%s-tls" (include "forkd.name" .)) -}}
{{- end -}}

{{- define "forkd.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository -}}
image: {{ required "set image.tag" .Values.image.tag | printf "%s:%s" $repository | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* What both kinds of pod have. It takes the root, and the values of one kind. */}}
{{- define "forkd.pod" -}}
{{- $own := index . 1 -}}
{{- /* A service called forkd would set FORKD_* variables. */ -}}
enableServiceLinks: false
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $own $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}

{{/* The variables that say how both kinds of pod call registries. */}}
{{- define "forkd.registries" -}}
{{- with .Values.registry.insecureHosts }}
- {name: FORKD_INSECURE_REGISTRY, value: {{ join "," . | quote }}}
{{- end }}
{{- if .Values.registry.ca }}
- {name: SSL_CERT_DIR, value: "/etc/ssl/certs:/etc/forkd/authorities"}
{{- end }}
{{- end -}}

{{/*
The sources of /etc/forkd. In one volume a tenant and its token arrive together,
and forkd reads both again without a restart. It takes the root, and whether the
pod serves TLS.
*/}}
{{- define "forkd.files" -}}
{{- $serves := index . 1 -}}
{{- with first . -}}
- configMap:
    name: {{ include "forkd.name" . }}
    items:
      - {key: forkd.toml, path: forkd.toml}
      {{- if .Values.registry.ca }}
      - {key: registry.crt, path: authorities/registry.crt}
      {{- end }}
- secret:
    name: {{ include "forkd.tokensSecret" . }}
{{- if or .Values.tls.nodes .Values.tls.gateway }}
- secret:
    name: {{ include "forkd.tlsSecret" . }}
    items:
      - {key: ca.crt, path: tls/ca.crt}
      {{- if $serves }}
      - {key: tls.crt, path: tls/tls.crt}
      - {key: tls.key, path: tls/tls.key}
      {{- end }}
{{- end }}
{{- end -}}
{{- end -}}
