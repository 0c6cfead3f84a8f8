// Package realpath resolves local paths as the kernel does. Unlike
// filepath.EvalSymlinks, it accepts a path that doesn't exist yet.
package realpath

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// maxLinks is Linux's limit on the links in one lookup.
const maxLinks = 40

// Resolve returns the absolute path, free of links, that path leads to.
func Resolve(path string) (string, error) {
	resolved, _, err := Trace(path)
	return resolved, err
}

// Trace is Resolve, but also returns the place of each link that it followed.
func Trace(path string) (resolved string, links []string, err error) {
	resolved = "/"
	if !filepath.IsAbs(path) {
		if resolved, err = syscall.Getwd(); err != nil { // os.Getwd may return a path through links
			return "", nil, os.NewSyscallError("getcwd", err)
		}
	}
	for rest := path; rest != ""; {
		var part string
		part, rest, _ = strings.Cut(rest, "/")
		next := filepath.Join(resolved, part)
		target, err := os.Readlink(next)
		if errors.Is(err, syscall.EINVAL) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, fs.ErrNotExist) {
			resolved = next
			continue
		} else if err != nil {
			return "", nil, err
		}
		if links = append(links, next); len(links) > maxLinks {
			return "", nil, &fs.PathError{Op: "resolve", Path: path, Err: syscall.ELOOP}
		}
		if filepath.IsAbs(target) {
			resolved = "/"
		}
		rest = target + "/" + rest
	}
	return resolved, links, nil
}
