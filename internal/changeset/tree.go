package changeset

import (
	"archive/tar"
	"errors"
	"io"
	"path"
	"strings"

	"github.com/forkd-go/forkd/api"
)

// A Tree writes a tar of some of a machine's files, in the order of names. The
// names are relative to the machine's root. It leaves out the files that don't
// exist, and the content of directories.
type Tree func(w io.Writer, names []string) error

// Each visits the files at some absolute paths, in order. One that doesn't
// exist has the kind Absent.
func (t Tree) Each(files []string, visit func(file string, s Source) error) error {
	r := t.open(files)
	defer r.close()
	for _, file := range files {
		source, err := r.take(file)
		if err == nil {
			err = visit(file, source)
		}
		if err != nil {
			return err
		}
	}
	return r.finish()
}

// A treeReader reads a Tree's tar as it arrives. It must be closed.
type treeReader struct {
	pipe    *io.PipeReader
	written chan struct{} // closed when the Tree has returned
	members *tar.Reader
	next    *tar.Header // read, and not yet taken
	ended   bool
}

func (t Tree) open(files []string) *treeReader {
	names := make([]string, len(files))
	for i, file := range files {
		names[i] = strings.TrimPrefix(file, "/")
	}
	pipe, w := io.Pipe()
	r := &treeReader{pipe: pipe, written: make(chan struct{}), members: tar.NewReader(pipe)}
	go func() {
		defer close(r.written)
		if len(names) == 0 {
			w.Close()
			return
		}
		w.CloseWithError(t(w, names))
	}()
	return r
}

func (r *treeReader) close() {
	r.pipe.Close()
	<-r.written
}

func (r *treeReader) peek() error {
	if r.next != nil || r.ended {
		return nil
	}
	h, err := r.members.Next()
	if errors.Is(err, io.EOF) {
		r.ended = true
		_, err = io.Copy(io.Discard, r.pipe) // a failure may come after the last file
	} else if err == nil && isSparse(h) {
		err = errors.New("a file is sparse")
	}
	r.next = h
	return blameGuest(err)
}

// take returns the next member if that is the file, and otherwise Absent.
func (r *treeReader) take(file string) (Source, error) {
	if err := r.peek(); err != nil {
		return Source{}, err
	}
	h := r.next
	if h == nil || path.Join("/", h.Name) != file {
		return Source{Kind: Absent}, nil
	}
	r.next = nil
	return sourceOf(h, r.members), nil
}

// finish fails unless every member has been taken.
func (r *treeReader) finish() error {
	if err := r.peek(); err != nil {
		return err
	}
	if r.next != nil {
		return api.Errorf(api.CodeGuest, "the guest sent the file %.200q, which was not asked for", r.next.Name)
	}
	return nil
}

// blameGuest gives a code to an error in reading a tar, unless it has one.
func blameGuest(err error) error {
	if api.CodeOf(err) == api.CodeInternal {
		return api.Errorf(api.CodeGuest, "read the guest's files: %w", err)
	}
	return err
}
