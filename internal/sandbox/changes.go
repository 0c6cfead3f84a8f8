package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"path"
	"strings"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
	"github.com/forkd-go/forkd/internal/store"
)

// Changes compares the files under root with those at the sandbox's fork or
// last rollback, or else in the snapshot since. To see those, it forks that
// snapshot again, with its workload frozen. So it reads no guest's filesystem on
// the host, and sees files that were never synced.
func (s *Sandbox) Changes(ctx context.Context, root, since string) (api.Changes, error) {
	changes, _, err := s.changes(ctx, root, since)
	return changes, err
}

// WriteChanges writes what Changes finds added or modified as a tar, with names
// relative to root.
func (s *Sandbox) WriteChanges(ctx context.Context, root, since string, w io.Writer) error {
	changes, root, err := s.changes(ctx, root, since)
	if err != nil {
		return err
	}
	names := []byte{0}
	for _, name := range append(changes.Added, changes.Modified...) {
		if name == root { // a single file
			root = path.Dir(root)
		}
		names = append(append(names, strings.Trim(strings.TrimPrefix(name, root), "/")...), 0)
	}
	return s.download(ctx, proto.OpReadFiles, root, names, w, nil)
}

func (s *Sandbox) changes(ctx context.Context, root, since string) (changes api.Changes, absolute string, err error) {
	err = s.withStartMachine(ctx, root, since, func(ctx context.Context, start, now *machine.Machine, root string) (err error) {
		absolute = root
		changes, err = compare(walk(ctx, start, root), walk(ctx, now, root))
		return err
	})
	return changes, absolute, err
}

// withStartMachine calls use with a machine at the starting point, the sandbox's own
// machine, and root as an absolute path.
func (s *Sandbox) withStartMachine(ctx context.Context, root, since string, use func(ctx context.Context, start, now *machine.Machine, root string) error) error {
	if err := checkPaths(root); err != nil {
		return err
	}
	return s.use(ctx, 0, func(ctx context.Context, now *machine.Machine) error {
		start, settings, err := s.reference(ctx, since)
		if err != nil {
			return fmt.Errorf("start the machine to compare with: %w", err)
		}
		defer s.manager.end(start)
		absolute := path.Clean(root)
		if !path.IsAbs(root) {
			absolute = path.Join("/", settings.WorkDir, root)
		}
		err = use(ctx, start.Machine, now, absolute)
		if errors.Is(err, errNowhere) {
			return api.Errorf(api.CodeNotFound, "there is no %s in the sandbox, and there was none before", absolute)
		}
		return err
	})
}

func (s *Sandbox) reference(ctx context.Context, since string) (_ *life, _ store.Settings, err error) {
	m := s.manager
	var snap *store.Snapshot
	st := start{waking: machine.Frozen}
	if since != "" {
		snap, err = m.acquire(ctx, store.Key{Tenant: s.tenant, Name: since})
	} else {
		defer m.end(nil, s.holdRecord()...)
		r, _ := s.state()
		snap, err = s.open(r.Base)
		st.cold = r.BaseCold
	}
	if err != nil {
		return nil, store.Settings{}, err
	}
	defer m.releaseSnapshot(snap)
	l, err := m.launcher(ctx, snap, new(record), st)
	if api.CodeOf(err) == api.CodeIncompatible {
		st.cold = true
		l, err = m.launcher(ctx, snap, new(record), st)
	}
	if err != nil {
		return nil, store.Settings{}, err
	}
	// A guest that made the snapshot may have left its frozen cgroup.
	own, _ := s.state()
	l.options.Outlive, l.options.Limits, l.options.Netns = false, limitsOf(own.Options), own.Options.PerChildNetns
	then, err := l.launch(ctx, "")
	return then, snap.Settings, err
}

// A listing gives entries in proto.WalkOrder, and ends after an error.
type listing = iter.Seq2[proto.Entry, error]

// maxWalked stops a guest that lists without end.
const maxWalked = 50_000_000

var errEnough = errors.New("no more entries are wanted")

func walk(ctx context.Context, m *machine.Machine, root string) listing {
	return func(yield func(proto.Entry, error) bool) {
		count := 0
		err := watched(ctx, m, proto.OpWalk, root, nil, func(message proto.Message) (err error) {
			for data := message.Data; message.Kind == proto.KindData && len(data) > 0; count++ {
				var e proto.Entry
				if e, data, err = proto.CutEntry(data); err != nil {
					return err
				} else if count > maxWalked {
					return api.Errorf(api.CodeTooLarge, "%s has over %d files: give a folder in it", root, maxWalked)
				} else if !isHistory(e.Path) && !yield(e, nil) {
					return errEnough
				}
			}
			return nil
		})
		if err != nil && !errors.Is(err, errEnough) {
			yield(proto.Entry{}, m.Explain(err))
		}
	}
}

var errNowhere = errors.New("both listings are empty")

func compare(before, after listing) (api.Changes, error) {
	changes, size := api.Changes{Added: []string{}, Modified: []string{}, Deleted: []string{}}, 0
	note := func(list *[]string, e proto.Entry) {
		if e.Type == api.TypeDir {
			e.Path = strings.TrimSuffix(e.Path, "/") + "/"
		}
		const entryCost = 32
		*list, size = append(*list, strings.Clone(e.Path)), size+len(e.Path)+entryCost
	}
	err := merge(before, after, func(old, now proto.Entry) error {
		existed, exists := old.Type != "", now.Type != ""
		retyped := (old.Type == api.TypeDir) != (now.Type == api.TypeDir)
		if existed && (!exists || retyped) {
			note(&changes.Deleted, old)
		}
		if exists && (!existed || retyped) {
			note(&changes.Added, now)
		} else if exists && now.Changed(old) {
			note(&changes.Modified, now)
		}
		if size > maxListBytes {
			return api.Errorf(api.CodeTooLarge, "the list of changes is over %d bytes: give a narrower path", maxListBytes)
		}
		return nil
	})
	return changes, err
}

// merge visits each path of two listings once. A listing that lacks the path
// contributes the zero Entry.
func merge(before, after listing, visit func(old, now proto.Entry) error) error {
	nextOld, stopOld := iter.Pull2(before)
	defer stopOld()
	nextNew, stopNew := iter.Pull2(after)
	defer stopNew()
	old, errOld, moreOld := nextOld()
	now, errNew, moreNew := nextNew()
	if !moreOld && !moreNew {
		return errNowhere
	}
	for (moreOld || moreNew) && errOld == nil && errNew == nil {
		var err error
		switch order := proto.WalkOrder(old.Path, now.Path); {
		case !moreNew || moreOld && order < 0:
			err = visit(old, proto.Entry{})
			old, errOld, moreOld = nextOld()
		case !moreOld || order > 0:
			err = visit(proto.Entry{}, now)
			now, errNew, moreNew = nextNew()
		default:
			err = visit(old, now)
			old, errOld, moreOld = nextOld()
			now, errNew, moreNew = nextNew()
		}
		if err != nil {
			return err
		}
	}
	return cmp.Or(errNew, errOld)
}
