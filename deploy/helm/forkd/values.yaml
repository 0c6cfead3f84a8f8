# docs/kubernetes.md explains these. The image and the registry have no default.

image:
  # Built from deploy/Dockerfile.
  repository: ""
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Snapshots and moved sandboxes travel between nodes through this repository.
# They hold whatever their guests held, so it must demand a login, to read and to write.
registry:
  # HOST/PATH, with no tag.
  repository: ""
  # A login, or a Secret of the type kubernetes.io/dockerconfigjson. Only gateways mount it.
  username: ""
  password: ""
  existingSecret: ""
  # PEM, for a registry whose certificate no public authority has signed.
  ca: ""
  # Each HOST or HOST:PORT that nodes and gateways may call with plain HTTP, for this
  # repository or for images. Logins and guests' memory then cross the network unencrypted.
  insecureHosts: []

tokens:
  # A Secret with the key token, and token.NAME for each tenant. Without one,
  # the chart makes random tokens, and keeps them at each upgrade.
  existingSecret: ""

# The keys are those of [tenants.NAME] in forkd.toml, such as:
#   evals: {share: [python], max_sandboxes: 100}
tenants: {}

tls:
  # From the gateways to the nodes.
  nodes: true
  # From clients to the gateways. Leave it off behind an ingress that ends TLS.
  gateway: false
  # A Secret with tls.crt, tls.key and ca.crt, whose certificate has the name
  # SERVICE.NAMESPACE.svc. Without one, the chart makes it, for ten years.
  existingSecret: ""
  # More DNS names and addresses for the certificate that the chart makes.
  extraNames: []
  extraAddresses: []

# Only gateways may call a node, since a tenant's quota over all nodes holds only there.
networkPolicy:
  enabled: true
  # More NetworkPolicyPeers that may, such as Prometheus.
  extraPeers: []

# Guests can't reach private addresses. These keep them from the cluster's own
# services and pods where those have public addresses too, as services do on GKE.
clusterRanges:
  # Read the ServiceCIDRs and the Nodes' pod ranges at each install and upgrade.
  # Whoever runs Helm must be allowed to list both.
  lookup: true
  # Have each daemon estimate the ranges from its own pod. This needs no rights.
  detect: true
  # More CIDRs to close.
  extra: []

node:
  # Snapshots and suspended sandboxes. Default: /var/lib/forkd-NAMESPACE-RELEASE.
  hostPath: ""
  # A device plugin's resource for /dev/kvm, such as devices.kubevirt.io/kvm.
  # With one the pod isn't privileged, and has only the capabilities below.
  kvmResource: ""
  # The first five give each sandbox its own user, the next measures its memory, and the rest install Debian.
  capabilities: [SETUID, SETGID, SETPCAP, DAC_OVERRIDE, KILL, SYS_PTRACE, CHOWN, FOWNER, FSETID, SYS_CHROOT]
  # Move a pod's sandboxes to other nodes before it stops, for half of the grace period
  # at most. Those that are left are suspended, and the next pod resumes them.
  drainOnStop: true
  terminationGracePeriodSeconds: 600
  # OnDelete leaves it to you when each node restarts.
  updateStrategy:
    type: RollingUpdate
  # The keys are those of forkd.toml, such as engine or max_sandboxes.
  settings:
    log_format: json
  # Every sandbox counts as this container's, and the daemon admits only those that fit in
  # its memory limit. Give memory as a request or as a limit, and the other is set to match.
  # With neither, both are 2Gi, which is only enough for a trial.
  resources:
    requests: {cpu: "1"}
  extraEnv: []
  # The kubelet never evicts a pod of this class. An eviction would end all of a node's sandboxes.
  priorityClassName: system-node-critical
  # To an autoscaler, a machine that runs only DaemonSets is empty, however many sandboxes it has.
  podAnnotations:
    karpenter.sh/do-not-disrupt: "true"
    cluster-autoscaler.kubernetes.io/enable-ds-eviction: "true"
  nodeSelector:
    kubernetes.io/os: linux
    kubernetes.io/arch: amd64
  tolerations: []
  affinity: {}

gateway:
  replicas: 2
  # A node that is silent for this long counts as lost, until it answers again.
  nodeTimeout: 5s
  service:
    type: ClusterIP
    port: 8889
    annotations: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  extraEnv: []
  priorityClassName: ""
  podAnnotations: {}
  nodeSelector:
    kubernetes.io/os: linux
    kubernetes.io/arch: amd64
  tolerations: []
  affinity: {}
