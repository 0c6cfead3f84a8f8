package cluster

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/pack/packtest"
	"github.com/forkd-go/forkd/test/testenv"
)

func nodeTemplate(t *testing.T, n namespace) corev1.PodTemplateSpec {
	return get[appsv1.DaemonSet](t, n, "daemonsets", "forkd-node").Spec.Template
}

// No kubelet runs here, so this checks what the kubelet decides by, in a pod
// that the API server has admitted.
func testEviction(t *testing.T, s *apiServer) {
	const criticalPriority = 2_000_000_000 // from which the kubelet refuses to evict a pod
	n := s.namespace(t, "eviction", "privileged")
	for values, want := range map[string]string{
		"image.tag=v1":                         "2Gi 2Gi",
		"node.resources.requests.memory=120Gi": "120Gi 120Gi",
		"node.resources.limits.memory=64Gi,node.kvmResource=devices.example.com/kvm": "64Gi 64Gi",
		"node.resources.requests.memory=1Gi,node.resources.limits.memory=3Gi":        "1Gi 3Gi",
	} {
		n.install(t, values, "node.podAnnotations.own=annotation")
		template := nodeTemplate(t, n)
		for _, annotation := range []string{"karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/enable-ds-eviction"} {
			equal(t, annotation, template.Annotations[annotation], "true")
		}
		spec := create(t, n, "pods", corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "node-"}, Spec: template.Spec}).Spec
		resources := spec.Containers[0].Resources
		equal(t, "the memory request and limit with "+values, fmt.Sprint(resources.Requests.Memory(), resources.Limits.Memory()), want)
		if *spec.Priority < criticalPriority {
			t.Errorf("with %s, the pod has the priority %d, so it can be evicted", values, *spec.Priority)
		}
	}
}

// The cluster's ranges here are public ones. Every address that a guest tries is on the
// loopback device of the tests' own network namespace, or has no route there.
func testClusterRanges(t *testing.T, s *apiServer) {
	const nodes, serviceRanges = "/api/v1/nodes", "/apis/networking.k8s.io/v1/servicecidrs"
	addMachine := func(name string, podRanges ...string) {
		call[any](t, s, s.admin, http.MethodPost, nodes, corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.NodeSpec{PodCIDRs: podRanges}})
	}
	addMachine("public", "198.18.1.0/24", "2001:db8::/64")
	addMachine("private", "10.8.0.0/24")
	addMachine("without-a-range")
	n := s.namespace(t, "ranges", "privileged")
	n.install(t) // so that its service gets no address from the range below
	added := networkingv1.ServiceCIDR{ObjectMeta: metav1.ObjectMeta{Name: "added"}, Spec: networkingv1.ServiceCIDRSpec{CIDRs: []string{"203.0.113.0/26"}}}
	call[any](t, s, s.admin, http.MethodPost, serviceRanges, added)

	closed := func(values ...string) string {
		n.install(t, values...)
		env := nodeTemplate(t, n).Spec.Containers[0].Env
		return env[slices.IndexFunc(env, func(v corev1.EnvVar) bool { return v.Name == "FORKD_PRIVATE_RANGE" })].Value
	}
	equal(t, "without a lookup", closed("clusterRanges.lookup=false,clusterRanges.extra={203.0.113.64/26}"), "$(MACHINE_ADDRESSES),203.0.113.64/26")
	const found = "$(MACHINE_ADDRESSES),198.18.0.0/16," + serviceNet + "0/24,203.0.113.0/26"
	equal(t, "by default", closed(), found)
	addMachine("later", "198.18.2.0/24")
	equal(t, "with one more machine, which must restart no pod", closed(runnable(t), "gateway.replicas=1"), found)

	r := n.startRelease(t, "a")
	node := r.direct(t, r.nodes["a"])
	_, err := node.Build(testenv.Context(t), api.BuildRequest{Tag: "python", Image: api.PythonImage}, nil)
	check(t, err)
	guest := fork(t, node, "python", 1)[0]
	targets := map[string]string{
		serviceNet + "77": serviceNet + "0/24", // the service range
		"203.0.113.5":     "203.0.113.0/26",    // one that was added
		"198.18.2.9":      "198.18.0.0/16",     // another machine's pods
		podNet + "200":    "192.0.0.0/16",      // pods that no Node lists, which the daemon detects
		"203.0.113.200":   "203.0.113.200/32",  // its own machine
		"203.0.113.130":   "",
	}
	for address := range targets {
		eval(t, guest, fmt.Sprintf("import socket; socket.socket().connect_ex((%q, 9))", address))
	}
	denials, err := guest.Denials(testenv.Context(t))
	check(t, err)
	equal(t, "the denials", len(denials), len(targets)-1)
	for _, d := range denials {
		contains(t, d.Reason, "private range "+targets[strings.TrimSuffix(d.Target, ":9")]+",")
	}
}

func testInsecureRegistry(t *testing.T, s *apiServer) {
	listener, err := net.Listen("tcp", serviceNet+"1:0")
	check(t, err)
	registry := httptest.NewUnstartedServer(packtest.StartRegistry(t, api.RegistryAuth{}).Config.Handler)
	registry.Listener.Close()
	registry.Listener = listener
	registry.Start()
	t.Cleanup(registry.Close)
	host := listener.Addr().String()

	// With each of these calls, one pod asks the registry for a tag.
	ask := func(namespace string, values ...string) (gateway, node error) {
		n := s.namespace(t, namespace, "privileged")
		n.install(t, append(values, runnable(t), "gateway.replicas=1,registry.repository="+host+"/snapshots")...)
		r := n.startRelease(t, "a")
		_, gateway = r.Snapshots(testenv.Context(t))
		_, node = r.direct(t, r.nodes["a"]).Pull(testenv.Context(t), api.PullRequest{Source: host + "/missing", RegistryAuth: new(api.RegistryAuth)}, nil)
		return gateway, node
	}
	gateway, node := ask("unlisted")
	refused(t, gateway, api.CodeRegistry, "--insecure-registry "+host)
	refused(t, node, api.CodeForbidden, "--insecure-registry "+host)
	gateway, node = ask("listed", "registry.insecureHosts={other.example.com,"+host+"}")
	check(t, gateway)
	refused(t, node, api.CodeNotFound, "does not have")
}
