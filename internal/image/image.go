// Package image turns a container image, a tar archive or a distribution's
// packages into a cached ext4 root disk. Nothing in it needs root.
package image

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/cachedir"
	"github.com/forkd-go/forkd/internal/image/debootstrap"
	"github.com/forkd-go/forkd/internal/image/ext4"
	"github.com/forkd-go/forkd/internal/image/hosttool"
	"github.com/forkd-go/forkd/internal/image/rootfs"
	"github.com/forkd-go/forkd/internal/pages"
)

// DefaultSizeMiB is the size of a root filesystem unless the user or its
// content asks for another. Unused space costs the host nothing.
const DefaultSizeMiB = 8192

// A Source says what a root disk is made from.
type Source struct {
	// Ref is a registry reference, oci:DIR, oci-archive:FILE,
	// docker-archive:FILE, docker-daemon:REF, tar:FILE or debootstrap:SUITE.
	Ref string
	// Extra lists packages to install. Only debootstrap: takes any.
	Extra []string
	// SizeMiB is the size of the filesystem. Zero means DefaultSizeMiB, or
	// more if the content needs it.
	SizeMiB int
	// Auth is the login to a registry. Nil means this process's Docker credentials.
	Auth *api.RegistryAuth
	// Transport carries the requests to a registry. It may be nil.
	Transport *Transport
}

// Config is how an image wants its commands run. It is stored in the cache.
type Config struct {
	Env        []string `json:"env,omitempty"`
	User       string   `json:"user,omitempty"`
	WorkDir    string   `json:"work_dir,omitempty"`
	Entrypoint []string `json:"entrypoint,omitempty"`
	Cmd        []string `json:"cmd,omitempty"`
}

// A RootDisk is a built image.
type RootDisk struct {
	// Path names a sparse ext4 file in the cache, whose size is a multiple of
	// 4096. Nothing may write to it.
	Path   string
	Config Config
	// Data lists the pages that are not holes, which a cache on a network
	// filesystem could not say.
	Data []pages.Range
}

// A builder serves one call of Build.
type builder struct {
	cacheDir string
	src      Source
	report   api.Reporter
}

// A fillFunc puts a source's files in tree. It may keep files of its own in
// the folder work, which is removed afterwards.
type fillFunc func(tree *rootfs.Tree, work string) (Config, error)

// Build returns the root disk for src from the cache, and makes it first if it
// is missing or damaged. Any number of processes may share one cache.
func Build(ctx context.Context, cacheDir string, src Source, report api.Reporter) (*RootDisk, error) {
	cacheDir, err := filepath.Abs(cacheDir)
	if err != nil {
		return nil, err
	}
	b := &builder{cacheDir, src, report}
	disk, err := b.build(ctx)
	switch {
	case err == nil:
		return disk, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT):
		return nil, api.Errorf(api.CodeNoSpace, "no room for %s in %s: free some space, or set FORKD_CACHE to a folder on a larger disk", src.Ref, cacheDir)
	case api.CodeOf(err) == api.CodeInternal && (errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) || errors.Is(err, syscall.ENOTDIR)):
		return nil, api.Errorf(api.CodeHostSetup, "use the cache: %w; set FORKD_CACHE to a folder that you can write to", err)
	}
	return nil, err
}

func (b *builder) build(ctx context.Context) (*RootDisk, error) {
	kind, location, err := parseRef(b.src.Ref)
	if err != nil {
		return nil, err
	}
	if size := b.src.SizeMiB; size != 0 && (size < ext4.MinSizeMiB || size > ext4.MaxSizeMiB) {
		return nil, api.Errorf(api.CodeInvalid, "a disk of %d MiB is out of range: give --size-mib from %d to %d", size, ext4.MinSizeMiB, ext4.MaxSizeMiB)
	}
	if len(b.src.Extra) > 0 && kind != kindDebootstrap {
		return nil, api.Errorf(api.CodeUnsupported, "cannot add packages to the disk of %s: only its guest can install them", b.src.Ref)
	}
	switch kind {
	case kindOCI:
		return b.fromLayout(ctx, location)
	case kindOCIArchive:
		return b.fromArchive(ctx, kind, location, (*archive).ociImage)
	case kindDockerArchive:
		return b.fromArchive(ctx, kind, location, (*archive).dockerImage)
	case kindDockerDaemon:
		return b.fromDocker(ctx, location)
	case kindTar:
		return b.fromTar(ctx, location)
	case kindDebootstrap:
		return b.fromPackages(ctx, location)
	}
	return b.fromRegistry(ctx, location)
}

// TakesPackages reports whether a Source with this Ref may have Extra.
func TakesPackages(ref string) bool {
	kind, _, err := parseRef(ref)
	return err == nil && kind == kindDebootstrap
}

// fromPackages names its disk without asking a mirror, so a cached one needs
// no network, and does not follow the suite's updates.
func (b *builder) fromPackages(ctx context.Context, suite string) (*RootDisk, error) {
	packages := slices.Compact(slices.Sorted(slices.Values(b.src.Extra)))
	if err := debootstrap.Validate(suite, packages); err != nil {
		return nil, err
	}
	id := kindDebootstrap + suite + " " + cachedir.Key(packages...)
	return b.cached(ctx, id, func(tree *rootfs.Tree, work string) (Config, error) {
		return Config{Env: debootstrap.Env()}, debootstrap.Install(ctx, tree, suite, packages, work, b.report)
	})
}

// Python returns the source of the default python snapshot on this host.
func Python() (Source, error) {
	suite, err := debootstrap.PythonSuite()
	if err != nil {
		return Source{}, err
	}
	return Source{Ref: kindDebootstrap + suite, Extra: []string{
		"python3", "python3-numpy", "python3-pip", "python-is-python3", "ca-certificates", "git", "patch", "curl", "procps",
	}}, nil
}

// CheckExt4 returns an api.CodeBadImage error unless the file at path holds a
// whole ext2, ext3 or ext4 filesystem.
func CheckExt4(path string) error {
	f, err := openRegular(path)
	if err != nil {
		return api.Errorf(api.CodeBadImage, "root disk: %w; give the path of a readable ext4 file", err)
	}
	defer f.Close()
	if err := ext4.Check(f); err != nil {
		return api.Errorf(api.CodeBadImage, "root disk %s: %w", path, err)
	}
	return nil
}

// MissingTools returns the host programs that Build needs and cannot find.
func MissingTools() []string {
	return append(hosttool.Missing(ext4.Tools()...), debootstrap.MissingTools()...)
}

// openRegular opens only a regular file: a pipe or a device might block.
func openRegular(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		reason := "not a regular file"
		if info.IsDir() {
			reason = "is a folder"
		}
		return nil, &fs.PathError{Op: "open", Path: path, Err: errors.New(reason)}
	}
	return os.Open(path)
}
