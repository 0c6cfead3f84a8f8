package cluster

import (
	"cmp"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/forkd-go/forkd/internal/home"
	"github.com/forkd-go/forkd/test/testenv"
)

// machineAddresses are what every pod is told of its machine. Nothing calls them.
const machineAddresses = "203.0.113.200,2001:db8::200"

// A machine stands for a Kubernetes node.
type machine struct {
	name string
	disk string // host paths are under this
}

// A pod is one that the API server has admitted. Its container runs under
// bubblewrap, with the arguments, variables, volumes, user and capabilities of its
// spec. The image is the host's /usr and /etc, with the programs under test.
//
// One thing differs from the spec: pods share a network, so each is told to listen
// on its own address and not on all.
type pod struct {
	corev1.Pod
	*process
	in  namespace
	on  machine
	ip  string
	dir string // has a folder for each projected volume

	unready, terminating bool
}

// startPod returns once the pod's probes pass. hosts is its /etc/hosts.
func (n namespace) startPod(t *testing.T, template corev1.PodTemplateSpec, on machine, hosts string) *pod {
	t.Helper()
	template.GenerateName, template.Spec.NodeName = template.Labels["app.kubernetes.io/component"]+"-", on.name
	n.server.addresses++
	p := &pod{in: n, on: on, ip: podNet + strconv.Itoa(10+n.server.addresses), dir: t.TempDir()}
	p.Pod = create(t, n, "pods", corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec})
	if len(p.Spec.Containers) != 1 || len(p.Spec.InitContainers) > 0 || len(p.container().Command) > 0 || *p.Spec.EnableServiceLinks {
		t.Fatalf("%s isn't a pod that these tests can run: %+v", p.Name, p.Spec)
	}
	writeFile(t, p.dir+"/hosts", "127.0.0.1 localhost\n"+hosts)
	p.project(t)
	command := []string{"forkd"}
	for _, arg := range p.container().Args {
		command = append(command, strings.Replace(arg, "--listen=:", "--listen="+p.ip+":", 1))
	}
	p.launch(t, command)
	for _, probe := range []*corev1.Probe{p.container().StartupProbe, p.container().LivenessProbe, p.container().ReadinessProbe} {
		if probe != nil {
			p.await(t, p.Name+" answers "+probe.HTTPGet.Path, func() bool { return p.passes(t, probe.HTTPGet) })
		}
	}
	return p
}

// launch starts the container. Killing its init, and not bubblewrap, makes kill
// wait until all its processes have gone.
func (p *pod) launch(t *testing.T, command []string) {
	t.Helper()
	reports, theirs, err := os.Pipe()
	check(t, err)
	defer reports.Close()
	cmd := exec.Command("bwrap", append([]string{"--info-fd", "3"}, p.confine(t, command)[1:]...)...)
	cmd.ExtraFiles = []*os.File{theirs}
	p.process = start(t, p.Name+" on "+p.on.name, cmd)
	theirs.Close()
	var info struct {
		Init int `json:"child-pid"`
	}
	check(t, json.NewDecoder(reports).Decode(&info))
	_, _ = io.Copy(io.Discard, reports) // it fails if it can't finish writing
	p.victim, err = os.FindProcess(info.Init)
	check(t, err)
}

func (p *pod) container() corev1.Container { return p.Spec.Containers[0] }

func (p *pod) port(t *testing.T, port intstr.IntOrString) int32 {
	t.Helper()
	for _, declared := range p.container().Ports {
		if declared.Name == port.String() || declared.ContainerPort == port.IntVal {
			return declared.ContainerPort
		}
	}
	t.Fatalf("%s has no port %s", p.Name, port.String())
	return 0
}

func (p *pod) address(t *testing.T, port intstr.IntOrString) string {
	return net.JoinHostPort(p.ip, fmt.Sprint(p.port(t, port)))
}

func (p *pod) passes(t *testing.T, probe *corev1.HTTPGetAction) bool {
	// A kubelet checks no certificate either.
	transport := &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}, DisableKeepAlives: true}
	url := strings.ToLower(string(probe.Scheme)) + "://" + p.address(t, probe.Port) + probe.Path
	r, err := http.NewRequestWithContext(testenv.Context(t), http.MethodGet, url, nil)
	check(t, err)
	response, err := transport.RoundTrip(r)
	if err != nil {
		return false
	}
	response.Body.Close()
	return response.StatusCode == http.StatusOK
}

// preStop runs the pod's hook.
func (p *pod) preStop(t *testing.T) (string, error) {
	return try(testenv.Context(t), nil, p.confine(t, p.container().Lifecycle.PreStop.Exec.Command)...)
}

// terminate sends SIGTERM to the container's program, which is the first child of
// its init, and waits for the grace period at most.
func (p *pod) terminate(t *testing.T) {
	t.Helper()
	children, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", p.victim.Pid))
	check(t, err)
	var program int
	_, err = fmt.Sscan(string(children), &program)
	check(t, err)
	check(t, syscall.Kill(program, syscall.SIGTERM))
	select {
	case <-p.exited:
		equal(t, "its status", p.cmd.ProcessState.ExitCode(), 0)
	case <-time.After(time.Duration(*p.Spec.TerminationGracePeriodSeconds) * time.Second):
		t.Fatalf("%s didn't stop", p.Name)
	}
}

// project brings the files of the pod's volumes up to date.
func (p *pod) project(t *testing.T) {
	t.Helper()
	for _, volume := range p.Spec.Volumes {
		if volume.Projected == nil {
			continue
		}
		for _, source := range volume.Projected.Sources {
			for path, content := range p.filesOf(t, source) {
				writeFile(t, filepath.Join(p.dir, volume.Name, path), content)
			}
		}
	}
}

func (p *pod) filesOf(t *testing.T, source corev1.VolumeProjection) map[string]string {
	t.Helper()
	data := map[string]string{}
	var items []corev1.KeyToPath
	switch {
	case source.ServiceAccountToken != nil:
		data[source.ServiceAccountToken.Path] = p.in.token(t, p.Spec.ServiceAccountName)
	case source.DownwardAPI != nil:
		for _, item := range source.DownwardAPI.Items {
			data[item.Path] = p.field(t, item.FieldRef)
		}
	case source.ConfigMap != nil:
		data, items = get[corev1.ConfigMap](t, p.in, "configmaps", source.ConfigMap.Name).Data, source.ConfigMap.Items
	default:
		for key, value := range get[corev1.Secret](t, p.in, "secrets", source.Secret.Name).Data {
			data[key] = string(value)
		}
		items = source.Secret.Items
	}
	if items == nil {
		return data
	}
	files := map[string]string{}
	for _, item := range items {
		if files[item.Path] = data[item.Key]; files[item.Path] == "" {
			t.Fatalf("%s mounts the key %s, which is missing", p.Name, item.Key)
		}
	}
	return files
}

func (p *pod) field(t *testing.T, field *corev1.ObjectFieldSelector) string {
	value, ok := map[string]string{"spec.nodeName": p.Spec.NodeName, "metadata.namespace": p.Namespace, "status.hostIPs": machineAddresses}[field.FieldPath]
	if !ok {
		t.Fatalf("these tests don't know the field %s", field.FieldPath)
	}
	return value
}

func (p *pod) env(t *testing.T) map[string]string {
	env := map[string]string{
		"PATH": "/opt/forkd:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/", "FORKD_HOME": "/var/lib/forkd", "FORKD_CACHE": "/var/cache/forkd",
		"KUBERNETES_SERVICE_HOST": apiHost, "KUBERNETES_SERVICE_PORT": apiPort,
	}
	for _, variable := range p.container().Env {
		value := variable.Value
		if variable.ValueFrom != nil {
			value = p.field(t, variable.ValueFrom.FieldRef)
		}
		for earlier, text := range env {
			value = strings.ReplaceAll(value, "$("+earlier+")", text)
		}
		env[variable.Name] = value
	}
	return env
}

// confine returns the command line that runs command as the pod's container.
func (p *pod) confine(t *testing.T, command []string) []string {
	args := []string{"bwrap", "--die-with-parent", "--unshare-pid", "--unshare-uts", "--hostname", p.Name, "--clearenv", "--chdir", "/"}
	for name, value := range p.env(t) {
		args = append(args, "--setenv", name, value)
	}
	args = append(args, p.mounts(t)...)
	security := p.container().SecurityContext
	if *cmp.Or(security.ReadOnlyRootFilesystem, new(false)) {
		args = append(args, "--remount-ro", "/")
	}
	switch user := *cmp.Or(security.RunAsUser, p.Spec.SecurityContext.RunAsUser); {
	case user != 0:
		args = append(args, "--unshare-user", "--uid", fmt.Sprint(user), "--gid", fmt.Sprint(user), "--cap-drop", "ALL")
	case *cmp.Or(security.Privileged, new(false)):
		args = append(args, "--bind", "/sys", "/sys")
	default:
		kept := "-all"
		for _, capability := range security.Capabilities.Add {
			kept += ",+" + strings.ToLower(string(capability))
		}
		args = append(args, "setpriv", "--inh-caps=-all", "--bounding-set="+kept)
	}
	return append(args, command...)
}

func (p *pod) mounts(t *testing.T) []string {
	args := []string{"--dev", "/dev", "--proc", "/proc", "--perms", "1777", "--dir", "/tmp", "--perms", "755", "--dir", "/etc", "--perms", "755", "--dir", "/opt"}
	etc, err := filepath.Glob("/etc/*")
	check(t, err)
	for _, path := range append(etc, "/usr", "/bin", "/sbin", "/lib", "/lib64", "/boot", "/sys") {
		if path != "/etc/hosts" && path != "/etc/forkd" {
			args = append(args, "--ro-bind-try", path, path)
		}
	}
	args = append(args, "--ro-bind", programs, "/opt/forkd", "--ro-bind", p.dir+"/hosts", "/etc/hosts")
	for _, mount := range p.container().VolumeMounts {
		volume := p.Spec.Volumes[slices.IndexFunc(p.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
		if volume.HostPath == nil {
			args = append(args, "--ro-bind", filepath.Join(p.dir, volume.Name), mount.MountPath)
			continue
		}
		// There is no network here to fetch a kernel or a base image from.
		cache, err := home.CacheDir()
		check(t, err)
		dir := filepath.Join(p.on.disk, volume.HostPath.Path)
		check(t, os.MkdirAll(dir, 0o755))
		args = append(args, "--bind", dir, mount.MountPath, "--bind", cache, p.env(t)["FORKD_CACHE"])
	}
	return args
}

func (p *pod) scheme() string {
	return strings.ToLower(string(p.container().ReadinessProbe.HTTPGet.Scheme))
}

// file reads one of those that the pod has in /etc/forkd.
func (p *pod) file(name string) (string, error) {
	content, err := os.ReadFile(filepath.Join(p.dir, "files", name))
	return string(content), err
}
