package changeset

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/forkd-go/forkd/api"
)

// A Bundle is all that WriteBundle wrote, held in a temporary file. It must be closed.
type Bundle struct {
	api.ChangeManifest

	spool   *os.File
	members map[string]*io.SectionReader
}

// ReadBundle reads a bundle to its end.
func ReadBundle(r io.Reader) (*Bundle, error) {
	spool, err := os.CreateTemp("", "forkd-changes-")
	if err != nil {
		return nil, err
	}
	b := &Bundle{spool: spool, members: map[string]*io.SectionReader{}}
	if err = os.Remove(spool.Name()); err == nil {
		err = b.read(r)
	}
	if err != nil {
		b.Close()
		return nil, fmt.Errorf("receive the changes: %w", err)
	}
	return b, nil
}

func (b *Bundle) read(r io.Reader) error {
	var offset int64
	for members := tar.NewReader(r); ; {
		h, err := members.Next()
		if errors.Is(err, io.EOF) {
			return errors.New("the bundle has no manifest")
		} else if err != nil {
			return err
		}
		if h.Name == api.ManifestName {
			return json.NewDecoder(members).Decode(&b.ChangeManifest)
		}
		size, err := io.Copy(b.spool, members)
		if err != nil {
			return err
		}
		b.members[h.Name] = io.NewSectionReader(b.spool, offset, size)
		offset += size
	}
}

// Close frees the temporary file.
func (b *Bundle) Close() error { return b.spool.Close() }
