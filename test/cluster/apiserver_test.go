package cluster

import (
	"bytes"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/forkd-go/forkd/test/testenv"
)

const (
	apiHost, apiPort = "127.0.0.1", "6443"
	apiURL           = "https://" + apiHost + ":" + apiPort
)

// An apiServer is kube-apiserver with RBAC on, and its etcd. Its ports are fixed,
// so there is one at a time.
type apiServer struct {
	*process
	dir, admin, ca string
	http           *http.Client
	addresses      int // how many pods have had one
}

// criticalPodsNeedAQuota configures admission as GKE does.
const criticalPodsNeedAQuota = `
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
  - name: ResourceQuota
    configuration:
      apiVersion: apiserver.config.k8s.io/v1
      kind: ResourceQuotaConfiguration
      limitedResources:
        - resource: pods
          matchScopes: [{scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}]
`

func startAPIServer(t *testing.T) *apiServer {
	s := &apiServer{dir: t.TempDir(), admin: rand.Text()}
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	check(t, err)
	writeFile(t, s.dir+"/accounts.key", string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})))
	writeFile(t, s.dir+"/tokens.csv", s.admin+",admin,admin,system:masters\n")
	writeFile(t, s.dir+"/admission.yaml", criticalPodsNeedAQuota)
	start(t, "etcd", exec.Command("etcd", "--data-dir", s.dir+"/etcd",
		"--listen-client-urls", "http://127.0.0.1:2379", "--advertise-client-urls", "http://127.0.0.1:2379", "--listen-peer-urls", "http://127.0.0.1:2380"))
	s.start(t)
	return s
}

func (s *apiServer) start(t *testing.T) {
	s.process = start(t, "kube-apiserver", exec.Command("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379",
		"--bind-address="+apiHost, "--secure-port="+apiPort, "--advertise-address="+podNet+"1", "--endpoint-reconciler-type=none",
		"--cert-dir="+s.dir, "--token-auth-file="+s.dir+"/tokens.csv", "--authorization-mode=RBAC", "--allow-privileged",
		"--service-account-key-file="+s.dir+"/accounts.key", "--service-account-signing-key-file="+s.dir+"/accounts.key",
		"--admission-control-config-file="+s.dir+"/admission.yaml",
		"--service-account-issuer="+apiURL, "--service-cluster-ip-range="+serviceNet+"0/24"))
	s.await(t, "the API server is ready", func() bool {
		ca, _ := os.ReadFile(s.dir + "/apiserver.crt") // it makes this as it starts
		s.ca, s.http = string(ca), &http.Client{Transport: trusting(string(ca), "")}
		status, _ := s.request(t, s.admin, http.MethodGet, "/readyz", nil)
		return status == http.StatusOK
	})
}

// trusting returns a transport that keeps no connections. name may be empty.
func trusting(ca, name string) *http.Transport {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(ca))
	return &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots, ServerName: name}, DisableKeepAlives: true}
}

// request returns the status 0 if there was no reply.
func (s *apiServer) request(t *testing.T, token, method, path string, object any) (status int, reply []byte) {
	t.Helper()
	var body []byte
	if object != nil {
		var err error
		body, err = json.Marshal(object)
		check(t, err)
	}
	r, err := http.NewRequestWithContext(testenv.Context(t), method, apiURL+path, bytes.NewReader(body))
	check(t, err)
	r.Header = http.Header{"Authorization": {"Bearer " + token}, "Content-Type": {"application/json"}}
	response, err := s.http.Do(r)
	if err != nil {
		return 0, []byte(err.Error())
	}
	defer response.Body.Close()
	reply, err = io.ReadAll(response.Body)
	check(t, err)
	return response.StatusCode, reply
}

// call makes a request that must succeed.
func call[T any](t *testing.T, s *apiServer, token, method, path string, object any) (result T) {
	t.Helper()
	status, reply := s.request(t, token, method, path, object)
	if status/100 != 2 {
		t.Fatalf("%s %s: %d %s", method, path, status, reply)
	}
	check(t, json.Unmarshal(reply, &result))
	return result
}

// A namespace has one release of the chart, called forkd.
type namespace struct {
	server *apiServer
	name   string
}

// namespace makes one that enforces a level of the Pod Security Standards.
func (s *apiServer) namespace(t *testing.T, name, level string) namespace {
	labels := map[string]string{"pod-security.kubernetes.io/enforce": level}
	call[any](t, s, s.admin, http.MethodPost, "/api/v1/namespaces", corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: labels}})
	n := namespace{s, name}
	create(t, n, "configmaps", corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "kube-root-ca.crt"}, Data: map[string]string{"ca.crt": s.ca}})
	return n
}

func (n namespace) path(resource string) string {
	group, ok := map[string]string{
		"daemonsets": "/apis/apps/v1", "deployments": "/apis/apps/v1",
		"endpointslices": "/apis/discovery.k8s.io/v1", "networkpolicies": "/apis/networking.k8s.io/v1",
	}[resource]
	if !ok {
		group = "/api/v1"
	}
	return group + "/namespaces/" + n.name + "/" + resource
}

func get[T any](t *testing.T, n namespace, resource, name string) T {
	t.Helper()
	return call[T](t, n.server, n.server.admin, http.MethodGet, n.path(resource)+"/"+name, nil)
}

func create[T any](t *testing.T, n namespace, resource string, object T) T {
	t.Helper()
	return call[T](t, n.server, n.server.admin, http.MethodPost, n.path(resource), object)
}

// put creates an object, or replaces it.
func (n namespace) put(t *testing.T, resource, name string, object any) {
	t.Helper()
	if status, _ := n.server.request(t, n.server.admin, http.MethodGet, n.path(resource)+"/"+name, nil); status == http.StatusNotFound {
		create(t, n, resource, object)
		return
	}
	call[any](t, n.server, n.server.admin, http.MethodPut, n.path(resource)+"/"+name, object)
}

func (n namespace) remove(t *testing.T, resource, name string) {
	t.Helper()
	call[any](t, n.server, n.server.admin, http.MethodDelete, n.path(resource)+"/"+name+"?gracePeriodSeconds=0", nil)
}

// token returns a new one for a service account.
func (n namespace) token(t *testing.T, account string) string {
	t.Helper()
	path := n.path("serviceaccounts") + "/" + account + "/token"
	return call[authenticationv1.TokenRequest](t, n.server, n.server.admin, http.MethodPost, path, authenticationv1.TokenRequest{}).Status.Token
}

func (s *apiServer) kubeconfig(t *testing.T, token string) string {
	return writeFile(t, filepath.Join(t.TempDir(), "kubeconfig"), fmt.Sprintf(`
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: test, user: {token: %q}}]
`, apiURL, s.dir+"/apiserver.crt", token))
}

// required are the values that have no default.
const required = "image.repository=images.example.com/forkd,image.tag=v1,registry.repository=registry.example.com/snapshots"

func helm(t *testing.T, args ...string) (string, error) {
	dir := t.TempDir()
	env := []string{"HELM_CACHE_HOME=" + dir, "HELM_CONFIG_HOME=" + dir, "HELM_DATA_HOME=" + dir, "KUBECACHEDIR=" + dir}
	return try(testenv.Context(t), env, append([]string{"helm"}, args...)...)
}

// install installs the chart, or upgrades it. Each of values is one for --set.
func (n namespace) install(t *testing.T, values ...string) {
	t.Helper()
	args := []string{"upgrade", "--install", "forkd", chart, "--kubeconfig", n.server.kubeconfig(t, n.server.admin), "--namespace", n.name, "--set", required}
	for _, value := range values {
		args = append(args, "--set", value)
	}
	_, err := helm(t, args...)
	check(t, err)
	n.activateQuotas(t)
}

// activateQuotas does the quota controller's part. A quota without a status admits no pod.
func (n namespace) activateQuotas(t *testing.T) {
	t.Helper()
	for _, quota := range get[corev1.ResourceQuotaList](t, n, "resourcequotas", "").Items {
		if quota.Status.Hard == nil {
			quota.Status = corev1.ResourceQuotaStatus{Hard: quota.Spec.Hard, Used: corev1.ResourceList{corev1.ResourcePods: {}}}
			call[any](t, n.server, n.server.admin, http.MethodPut, n.path("resourcequotas")+"/"+quota.Name+"/status", quota)
		}
	}
}
