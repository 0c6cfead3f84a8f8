package gitpatch

import (
	"bytes"
	"context"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/git-pkgs/gitignore"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/changeset"
)

// Every path is matched against every pattern, so these bound the work.
const (
	maxIgnoreBytes = 1 << 20
	maxIgnoreLines = 20_000
)

// maxDirBytes bounds the names of the directories that may hold a .gitignore.
const maxDirBytes = 16 << 20

// withoutIgnored drops what the guest's .gitignore files name.
func withoutIgnored(ctx context.Context, c *changeset.Comparison) (*changeset.Comparison, error) {
	top, err := repositoryRoot(c)
	if err != nil {
		return nil, err
	}
	rules, err := readRules(c, top)
	if err != nil {
		return nil, err
	}
	c = c.Select(func(found changeset.Candidate) bool {
		return ctx.Err() == nil && !rules.MatchPath(relative(top, path.Join(c.Root, found.Name)), false)
	})
	return c, context.Cause(ctx)
}

// relative returns the name of file within the directory top.
func relative(top, file string) string {
	return strings.TrimPrefix(strings.TrimPrefix(file, top), "/")
}

// repositoryRoot returns the nearest directory at or above the comparison's
// root that has a .git. If there is none, it returns the comparison's root.
func repositoryRoot(c *changeset.Comparison) (string, error) {
	markers := []string{path.Join(c.Root, ".git")}
	for dir := c.Root; dir != "/"; {
		dir = path.Dir(dir)
		markers = append(markers, path.Join(dir, ".git"))
	}
	slices.Reverse(markers)
	top := c.Root
	err := c.Guest.Each(markers, func(marker string, s changeset.Source) error {
		if s.Kind != changeset.Absent {
			top = path.Dir(marker)
		}
		return nil
	})
	return top, err
}

// readRules reads the .gitignore of each directory from top down to the changes.
func readRules(c *changeset.Comparison, top string) (*gitignore.Matcher, error) {
	dirs, notDirs, dirBytes := map[string]bool{top: true}, map[string]bool{}, 0
	for _, found := range c.Candidates() {
		file := path.Join(c.Root, found.Name)
		notDirs[file] = found.Guest.Type != api.TypeDir
		for dir := path.Dir(file); !dirs[dir]; dir = path.Dir(dir) {
			dirs[dir] = true
			dirBytes += len(dir)
		}
		if dirBytes > maxDirBytes {
			return nil, api.Errorf(api.CodeTooLarge, "the changes in %s are in too many directories: give a narrower path", c.Root)
		}
	}
	var files []string
	for _, dir := range slices.Sorted(maps.Keys(dirs)) { // a deeper file comes later, and so takes precedence
		if !notDirs[dir] {
			files = append(files, path.Join(dir, ".gitignore"))
		}
	}
	rules := gitignore.New("") // with no root, it reads none of the host's files
	size, lines := 0, 0
	err := c.Guest.Each(files, func(file string, s changeset.Source) error {
		if s.Kind != changeset.File && s.Kind != changeset.Exec {
			return nil
		}
		_, patterns, err := s.Read(maxIgnoreBytes)
		if err != nil {
			return err
		}
		size += len(patterns)
		lines += bytes.Count(patterns, []byte("\n"))
		if patterns == nil || size > maxIgnoreBytes || lines > maxIgnoreLines {
			return api.Errorf(api.CodeTooLarge, "the .gitignore files in %s have over %d bytes or %d lines: give a narrower path", top, maxIgnoreBytes, maxIgnoreLines)
		}
		rules.AddPatterns(patterns, relative(top, path.Dir(file)))
		return nil
	})
	return rules, err
}
