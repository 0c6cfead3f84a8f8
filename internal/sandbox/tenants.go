package sandbox

import (
	"cmp"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/image"
	"github.com/forkd-go/forkd/internal/network"
	"github.com/forkd-go/forkd/internal/store"
	"github.com/forkd-go/forkd/internal/tenant"
)

func (m *Manager) tenants() tenant.Table {
	if m.config.Tenants == nil {
		return nil
	}
	return m.config.Tenants()
}

func (m *Manager) tenant(name string) tenant.Tenant { return m.tenants().Get(name) }

// Owner returns the tenant of a sandbox, or the operator if there is none.
func (m *Manager) Owner(id string) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.sandboxes[id]; s != nil {
		return s.tenant
	}
	return api.Operator
}

// visible returns the key that a name stands for: the tenant's own, or else one
// that the operator shares with it.
func (m *Manager) visible(k store.Key) store.Key {
	if !m.tenant(k.Tenant).Shares(k.Name) {
		return k
	}
	if _, unfinished := m.writing.list(k.Tenant)[k.Name]; unfinished || m.store.CheckFree(k) != nil {
		return k
	}
	if shared := (store.Key{Tenant: api.Operator, Name: k.Name}); m.store.CheckFree(shared) != nil {
		return shared
	}
	return k
}

// checkOwn refuses a name that stands for a shared snapshot.
func (m *Manager) checkOwn(k store.Key) error {
	if m.visible(k) != k {
		return NotOwn(k.Name)
	}
	return nil
}

// NotOwn refuses the removal of a shared snapshot.
func NotOwn(tag string) error {
	return api.Errorf(api.CodeForbidden, "snapshot %q is the operator's, who shares it: only they can remove it", tag)
}

// sharedWith returns the operator's snapshots that a tenant can see.
func (m *Manager) sharedWith(t tenant.Tenant) []store.Key {
	if len(t.Share) == 0 {
		return nil
	}
	keys, _ := m.store.Tags(api.Operator) // the operator's own calls report a failure
	return slices.DeleteFunc(keys, func(k store.Key) bool { return !t.Shares(k.Name) })
}

// AsShared takes out of a description the names of the operator's other things.
func AsShared(info api.Snapshot) api.Snapshot {
	info.Shared, info.BranchedFrom, info.ParentTag, info.ParentContentHash = true, "", nil, nil
	info.Ancestors, info.Dependents, info.ChainDepth = []string{}, []string{}, 0
	info.OwnBytes, info.SharedBytes = 0, info.OwnBytes+info.SharedBytes
	return info
}

func needsRight(t tenant.Tenant, has bool, right, what string) error {
	if has {
		return nil
	}
	return api.Errorf(api.CodeForbidden, "tenant %s may not %s: the operator can set %s = true for it", t.Name, what, right)
}

// registryAuth refuses a tenant that may not use the daemon's network, and keeps
// the others from the daemon's Docker logins.
func (m *Manager) registryAuth(name string, auth *api.RegistryAuth) (*api.RegistryAuth, error) {
	t := m.tenant(name)
	if !t.IsOperator() {
		auth = cmp.Or(auth, new(api.RegistryAuth))
	}
	return auth, needsRight(t, t.Images, "images", "build from an image, push or pull")
}

// admitRecipe holds a build to its tenant's rights.
func (m *Manager) admitRecipe(name string, r *recipe) (err error) {
	t := m.tenant(name)
	if r.imageCache = m.config.CacheDir; !t.IsOperator() { // a cached image asks for no login
		r.imageCache = filepath.Join(r.imageCache, "tenants", name)
	}
	if _, onHost := image.HostPath(r.Image); r.Image != "" && !onHost {
		if r.RegistryAuth, err = m.registryAuth(name, r.RegistryAuth); err != nil {
			return err
		}
	}
	if image.FromDocker(r.Image) && !t.IsOperator() {
		return api.Errorf(api.CodeForbidden, "the host's Docker images are the operator's alone: give a registry reference")
	}
	if r.From == "" {
		err = m.checkSize(name, r.settings)
	}
	r.policy = m.confine(name, r.policy)
	return cmp.Or(err, m.checkNetwork(name, r.Network))
}

// checkNetwork refuses allow entries that confine would make useless.
func (m *Manager) checkNetwork(name string, n *api.Network) error {
	t := m.tenant(name)
	policy, err := network.NewPolicy(n)
	policy = policy.WithPrivateRanges(m.config.PrivateRanges)
	return cmp.Or(err, needsRight(t, t.PrivateNetwork || !policy.NamesPrivate(), "private_network", "allow addresses that aren't public"))
}

// confine adds the operator's rules to a policy. Every gate's policy must pass through it.
func (m *Manager) confine(name string, p network.Policy) network.Policy {
	p = p.WithPrivateRanges(m.config.PrivateRanges)
	if m.tenant(name).PrivateNetwork {
		return p
	}
	return p.OnlyPublic()
}

// Tenants describes all tenants to the operator, and to another only itself.
func (m *Manager) Tenants(caller string) ([]api.Tenant, error) {
	table, names := m.tenants(), []string{caller}
	if caller == api.Operator {
		stored, err := m.store.Tenants()
		if err != nil {
			return nil, err
		}
		names = slices.Concat(names, stored, table.Names())
		for _, s := range m.all() {
			names = append(names, s.tenant)
		}
		for _, dir := range []string{m.config.Home.PoolDir(), m.config.Home.WorkspaceDir()} {
			entries, _ := os.ReadDir(dir) // it is made with the first
			for _, entry := range entries {
				names = append(names, entry.Name())
			}
		}
	}
	var list []api.Tenant
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		t := table.Get(name)
		keys, err := m.store.Tags(name)
		if err != nil {
			return nil, err
		}
		info := api.Tenant{
			Name: name, HasToken: t.Secret() != nil, Sandboxes: len(m.owned(name)), Snapshots: len(keys),
			StoreBytes: m.store.Usage(keys, m.sharedWith(t)), Quota: t.Quota,
			Pooled: m.pools.size(func(k store.Key) bool { return k.Tenant == name }),
		}
		workspaces, _ := m.workspaces.List(name) // listing them reports a failure
		if info.HasToken || info.Sandboxes+info.Snapshots+info.Pooled+len(workspaces) > 0 {
			list = append(list, info)
		}
	}
	return list, nil
}
