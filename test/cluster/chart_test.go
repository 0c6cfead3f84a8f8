package cluster

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"
	appsv1 "k8s.io/api/apps/v1"
	authorizationv1 "k8s.io/api/authorization/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/pack/packtest"
	"github.com/forkd-go/forkd/test/testenv"
)

func TestTheChartRefusesMistakes(t *testing.T) {
	_, err := helm(t, "lint", "--strict", "--kube-version", "1.30.0", "--set", required, chart)
	check(t, err)
	for value, want := range map[string]string{
		"image.repository=":                                                 "set image.repository",
		"image.repository=images.example.com/forkd:v1":                      "repository",
		"image.tag=":                                                        "set image.tag",
		"registry.repository=":                                              "set registry.repository",
		"registry.repository=https://r.example.com/a":                       "repository",
		"registry.repository=r.example.com/a:v1":                            "repository",
		"registry.repository=team/snapshots":                                "repository",
		"registry.username=a":                                               "password",
		"registry.password=a":                                               "password",
		"registry.ca=/etc/ssl/ca.pem":                                       "BEGIN CERTIFICATE",
		"registry.insecureHosts={http://r.example.com}":                     "insecureHosts",
		"clusterRanges.extra={203.0.113.0/33}":                              "extra",
		"tenant.a.images=true":                                              "tenant",
		"tenants.default.images=true":                                       "default",
		"tenants.a.images=true":                                             "no login",
		"tenants.a/b.images=true":                                           "a/b",
		"tenants.a.maxSandboxes=1":                                          "maxSandboxes",
		"tenants.a.max_sandboxes=-1":                                        "max_sandboxes",
		"tenants.a.share={py-[}":                                            "share",
		"tls.nodes=yes":                                                     "nodes",
		"tls.extraAddresses={forkd.example.com}":                            "extraAddresses",
		"node.hostPath=data":                                                "hostPath",
		"node.hostPath=/":                                                   "hostPath",
		"node.kvmResource=/dev/kvm":                                         "kvmResource",
		"node.capabilities={CAP_KILL}":                                      "capabilities",
		"node.settings.engine=xen":                                          "engine",
		"node.settings.listen=:80":                                          "listen",
		"node.settings.stall_timeout=10":                                    "stall_timeout",
		"node.updateStrategy.rollingUpdate.maxSurge=1":                      "maxSurge", // two daemons can't share a home
		"gateway.replicas=0":                                                "replicas",
		"gateway.service.port=70000":                                        "port",
		"gateway.extraEnv[0].name=A,gateway.extraEnv[0].value=1":            "value",
		"registry.username=a,registry.password=b,registry.existingSecret=c": "existingSecret",
	} {
		if out, err := helm(t, "template", "forkd", chart, "--kube-version", "1.30.0", "--set", required, "--set", value); err == nil || !strings.Contains(out, want) {
			t.Errorf("%s: got %.300q, want a refusal with %q", value, out, want)
		}
	}
}

// The schema lists the daemon's settings, so a new one must be added there or here.
func TestTheSchemaKnowsEverySetting(t *testing.T) {
	type object struct {
		Properties           map[string]json.RawMessage
		AdditionalProperties json.RawMessage
	}
	parse := func(text []byte) (o object) {
		check(t, json.Unmarshal(text, &o))
		return o
	}
	text, err := os.ReadFile(chart + "/values.schema.json")
	check(t, err)
	top := parse(text).Properties

	config := writeFile(t, filepath.Join(t.TempDir(), "forkd.toml"), "[tenants.a]\n")
	var settings map[string]any
	check(t, toml.Unmarshal([]byte(run(t, []string{"FORKD_HOME=" + t.TempDir()}, filepath.Join(programs, "forkd"), "serve", "--check", "--config", config)), &settings))
	compare := func(schema object, got map[string]any, leftOut ...string) {
		offered := slices.AppendSeq(leftOut, maps.Keys(schema.Properties))
		slices.Sort(offered)
		equal(t, "the keys", fmt.Sprint(offered), fmt.Sprint(slices.Sorted(maps.Keys(got))))
	}
	compare(parse(parse(top["node"]).Properties["settings"]), settings,
		"allow_path", "any_port", "detect_cluster_ranges", "ephemeral", "insecure_registry", "listen", "node_name", "private_range",
		"suspend_on_stop", "tenants", "tls_cert", "tls_key", "token_file")
	compare(parse(parse(top["tenants"]).AdditionalProperties), settings["tenants"].(map[string]any)["a"].(map[string]any), "allow_path", "token_file")
}

// runnable returns the values that pods need in order to run here.
func runnable(t *testing.T) string {
	return "node.settings.engine=qemu-tcg,gateway.nodeTimeout=1m,registry.repository=" + packtest.StartRegistry(t, api.RegistryAuth{}).Host + "/snapshots"
}

func TestChart(t *testing.T) {
	s := startAPIServer(t)
	n := s.namespace(t, "defaults", "privileged")
	n.install(t, runnable(t), "tenants.a.max_store_mib=10000000", "node.settings.max_upload_mib=20000000", "node.settings.dns={192.0.2.53,192.0.2.54:5353}")

	t.Run("the accounts can do no more than they need", func(t *testing.T) { testAccounts(t, n) })
	t.Run("the gateway meets the restricted standard", func(t *testing.T) { testRestricted(t, n) })
	t.Run("only gateways may call nodes", func(t *testing.T) { testNetworkPolicy(t, n) })
	t.Run("its pods run", func(t *testing.T) {
		r := n.startRelease(t, "a")
		equal(t, "the schemes", r.gateways[0].scheme()+" "+r.nodes["a"].scheme(), "http https")
		for _, secret := range []string{"tls/tls.key", "tls/ca.key"} {
			if _, err := r.gateways[0].file(secret); err == nil {
				t.Errorf("the gateway has %s", secret)
			}
		}
		equal(t, "the node's volumes, which lack an account's token", len(r.nodes["a"].Spec.Volumes), 2)
		settings := run(t, nil, r.nodes["a"].confine(t, slices.Concat([]string{"forkd"}, r.nodes["a"].container().Args, []string{"--check"}))...)
		contains(t, settings, "max_store_mib = 10000000", "max_upload_mib = 20000000", `dns = ["192.0.2.53","192.0.2.54:5353"]`, `node_name = "a"`)
		info, err := os.Stat(r.nodes["a"].on.disk + "/var/lib/forkd-defaults-forkd/home")
		check(t, err)
		equal(t, "the home's mode", info.Mode().Perm(), 0o700)

		template := get[appsv1.Deployment](t, n, "deployments", "forkd-gateway").Spec.Template
		args := &template.Spec.Containers[0].Args
		*args = slices.DeleteFunc(*args, func(arg string) bool { return strings.HasPrefix(arg, "--node-tls") })
		r.gateways = []*pod{n.startPod(t, template, r.nodes["a"].on, r.hosts)}
		r.awaitState(t, "a", api.NodeReady) // a gateway uses TLS without being told to
	})
	t.Run("the kubelet evicts the node's pod last", func(t *testing.T) { testEviction(t, s) })
	t.Run("a registry without TLS must be listed", func(t *testing.T) { testInsecureRegistry(t, s) })
	t.Run("secrets of one's own, and no TLS", func(t *testing.T) { testOwnSecrets(t, s) })
	t.Run("an upgrade keeps secrets and pods", func(t *testing.T) { testUpgrade(t, s) })
	// After this one, a new service may get an address that no test can listen on.
	t.Run("the cluster's ranges are closed to guests", func(t *testing.T) { testClusterRanges(t, s) })
	t.Run("the nodes are followed", func(t *testing.T) { testDiscovery(t, s) }) // last: it restarts the API server
}

func testAccounts(t *testing.T, n namespace) {
	s := n.server
	rules := func(token, namespace string) (all []string) {
		review := authorizationv1.SelfSubjectRulesReview{Spec: authorizationv1.SelfSubjectRulesReviewSpec{Namespace: namespace}}
		status := call[authorizationv1.SelfSubjectRulesReview](t, s, token, http.MethodPost, "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews", review).Status
		equal(t, "the list of rules is incomplete", status.Incomplete, false)
		for _, rule := range status.ResourceRules {
			all = append(all, fmt.Sprint(rule.Verbs, rule.APIGroups, rule.Resources))
		}
		for _, rule := range status.NonResourceRules {
			all = append(all, fmt.Sprint(rule.Verbs, rule.NonResourceURLs))
		}
		return all
	}
	create(t, n, "serviceaccounts", corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: "nobody"}})
	everyones := rules(n.token(t, "nobody"), n.name)
	granted := func(account, namespace string) string {
		return strings.Join(slices.DeleteFunc(rules(n.token(t, account), namespace), func(rule string) bool { return slices.Contains(everyones, rule) }), "; ")
	}
	equal(t, "the gateway's rights", granted("forkd-gateway", n.name), "[list watch] [discovery.k8s.io] [endpointslices]")
	equal(t, "the gateway's rights elsewhere", granted("forkd-gateway", "default"), "")
	equal(t, "the node's rights", granted("forkd-node", n.name), "")
	status, _ := s.request(t, n.token(t, "forkd-gateway"), http.MethodGet, n.path("secrets")+"/forkd-tokens", nil)
	equal(t, "the gateway's request for a secret", status, http.StatusForbidden)
}

func testRestricted(t *testing.T, n namespace) {
	strict := n.server.namespace(t, "strict", "restricted")
	admit := func(template corev1.PodTemplateSpec) (int, []byte) {
		create(t, strict, "serviceaccounts", corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: template.Spec.ServiceAccountName}})
		pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{GenerateName: "pod-"}, Spec: template.Spec}
		return n.server.request(t, n.server.admin, http.MethodPost, strict.path("pods"), pod)
	}
	if status, reply := admit(get[appsv1.Deployment](t, n, "deployments", "forkd-gateway").Spec.Template); status != http.StatusCreated {
		t.Errorf("the gateway: %d %s", status, reply)
	}
	_, reply := admit(get[appsv1.DaemonSet](t, n, "daemonsets", "forkd-node").Spec.Template)
	contains(t, string(reply), "violates PodSecurity")
}

// Nothing enforces the policy here, so this reads it.
func testNetworkPolicy(t *testing.T, n namespace) {
	policy := get[networkingv1.NetworkPolicy](t, n, "networkpolicies", "forkd-nodes").Spec
	node := get[appsv1.DaemonSet](t, n, "daemonsets", "forkd-node").Spec.Template
	gateway := get[appsv1.Deployment](t, n, "deployments", "forkd-gateway").Spec.Template
	picks := func(selector *metav1.LabelSelector) [2]bool {
		parsed, err := metav1.LabelSelectorAsSelector(selector)
		check(t, err)
		return [2]bool{parsed.Matches(labels.Set(node.Labels)), parsed.Matches(labels.Set(gateway.Labels))}
	}
	equal(t, "it guards the node, and the gateway", picks(&policy.PodSelector), [2]bool{true, false})
	equal(t, "its rules, and their peers", [2]int{len(policy.Ingress), len(policy.Ingress[0].From)}, [2]int{1, 1})
	equal(t, "it admits the node, and the gateway", picks(policy.Ingress[0].From[0].PodSelector), [2]bool{false, true})
	equal(t, "its port", policy.Ingress[0].Ports[0].Port.IntVal, node.Spec.Containers[0].Ports[0].ContainerPort)
}

func testOwnSecrets(t *testing.T, s *apiServer) {
	n := s.namespace(t, "own", "privileged")
	for name, data := range map[string]map[string]string{
		"tokens": {"token": "the-operators\n", "token.a": "the-tenants"},
		"login":  {".dockerconfigjson": `{"auths": {}}`},
	} {
		create(t, n, "secrets", corev1.Secret{ObjectMeta: metav1.ObjectMeta{Name: name}, StringData: data})
	}
	n.install(t, runnable(t), "tokens.existingSecret=tokens,registry.existingSecret=login,tenants.a.max_sandboxes=7",
		"tls.nodes=false,gateway.replicas=1,gateway.service.port=80")
	for _, secret := range get[corev1.SecretList](t, n, "secrets", "").Items {
		if strings.HasPrefix(secret.Name, "forkd") {
			t.Errorf("the chart made the secret %s", secret.Name)
		}
	}
	r := n.startRelease(t, "a")
	equal(t, "the operator's token", r.Token(), "the-operators")
	_, err := r.as(t, "token.a").Sandboxes(testenv.Context(t))
	check(t, err)
	_, err = r.nodes["a"].preStop(t)
	check(t, err)
	r.awaitNodes(t)
}

func testUpgrade(t *testing.T, s *apiServer) {
	n := s.namespace(t, "upgrade", "privileged")
	state := func() map[string]string {
		all := map[string]string{}
		for _, name := range []string{"forkd-tokens", "forkd-tls"} {
			for key, value := range get[corev1.Secret](t, n, "secrets", name).Data {
				all[key] = string(value)
			}
		}
		all["nodes"] = fmt.Sprint(get[appsv1.DaemonSet](t, n, "daemonsets", "forkd-node").Generation)
		all["gateways"] = fmt.Sprint(get[appsv1.Deployment](t, n, "deployments", "forkd-gateway").Generation)
		return all
	}
	last := map[string]string{}
	changes := func(values ...string) string {
		n.install(t, values...)
		now, all := state(), maps.Clone(last)
		maps.Copy(all, now)
		maps.DeleteFunc(all, func(key, _ string) bool { return now[key] == last[key] })
		last = now
		return strings.Join(slices.Sorted(maps.Keys(all)), " ")
	}
	const a, b = "tenants.a.max_snapshots=1", "tenants.b.max_snapshots=1"
	equal(t, "the install", changes(a), "ca.crt ca.key gateways nodes tls.crt tls.key token token.a")
	equal(t, "a new tenant", changes(a, b), "token.b")
	equal(t, "one tenant fewer, and a new image", changes(b, "image.tag=v2"), "gateways nodes token.a")
	equal(t, "a new name", changes(b, "image.tag=v2", "tls.extraNames={*.forkd.example.com}"), "tls.crt tls.key")

	pair, err := tls.X509KeyPair([]byte(last["tls.crt"]), []byte(last["tls.key"]))
	check(t, err)
	_, err = pair.Leaf.Verify(x509.VerifyOptions{DNSName: "port.forkd.example.com", Roots: trusting(last["ca.crt"], "").TLSClientConfig.RootCAs})
	check(t, err)
}
