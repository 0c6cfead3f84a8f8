package soak

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/client"
)

// marks is a sorted set of things that were written to guests. Each is unique,
// and is a file in markDir or an item of a list in Python.
type marks []string

const (
	markDir  = "/marks/"
	markList = "globals().setdefault('marks', [])"

	evalPrefix  = "eval-"
	filePrefix  = "file-"
	smallPrefix = filePrefix + "small-" // uploaded, and left in the guest's cache
	largePrefix = filePrefix + "large-" // written and synced by a command
)

func (m marks) union(other ...string) marks {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(m, other))))
}

func (m marks) without(other marks) marks {
	return slices.DeleteFunc(slices.Clone(m), func(mark string) bool { return slices.Contains(other, mark) })
}

func (m marks) intersection(other marks) marks { return m.without(m.without(other)) }

func (m marks) withPrefix(prefix string) marks {
	return slices.DeleteFunc(slices.Clone(m), func(mark string) bool { return !strings.HasPrefix(mark, prefix) })
}

// contents is the model of what a guest or a snapshot holds. The zero value is a base image's.
type contents struct {
	marks  marks // it has each of these, with the right bytes
	synced marks // those of marks that outlast its machine
	// unknown marks may be missing or damaged, as a machine was lost before it synced
	// them. The guest has no marks other than these and the first.
	unknown marks
}

func (c contents) with(mark string) contents {
	c.marks = c.marks.union(mark)
	if strings.HasPrefix(mark, largePrefix) {
		c.synced = c.synced.union(mark)
	}
	return c
}

// afterSync is c once its guest has written all of its files to its disk.
func (c contents) afterSync() contents {
	c.synced = c.marks.withPrefix(filePrefix)
	return c
}

// afterRecovery is c once its machine is lost and its disk has been booted.
func (c contents) afterRecovery() contents {
	unsynced := c.marks.withPrefix(filePrefix).without(c.synced)
	return contents{marks: c.synced, synced: c.synced, unknown: c.unknown.union(unsynced...)}
}

// commonContents returns what holds for a guest that is known only to be in one of
// some conditions, of which there is at least one.
func commonContents(possible []condition) contents {
	common := possible[0].contents
	var seen marks
	for _, c := range possible {
		common.marks = common.marks.intersection(c.marks)
		common.synced = common.synced.intersection(c.synced)
		seen = seen.union(c.marks...).union(c.unknown...)
	}
	common.unknown = seen.without(common.marks)
	return common
}

// checksums maps marks to the checksums of their files. A mark in Python has an empty one.
type checksums map[string]string

// holds reports whether the marks that were found in a guest are those of c.
func (s *soak) holds(found checksums, c contents) bool {
	names := marks(slices.Sorted(maps.Keys(found)))
	return slices.Equal(names.without(c.unknown), c.marks) && len(s.damaged(found).intersection(c.marks)) == 0
}

// damaged returns the marks whose bytes aren't those that were written.
func (s *soak) damaged(found checksums) (damaged marks) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for mark, sum := range found {
		if sum != s.written[mark] {
			damaged = damaged.union(mark)
		}
	}
	return damaged
}

// readMarks drops a guest's caches and reads all of its marks, but for the void ones.
func (a *actor) readMarks(id string) (found checksums, err error) {
	err = a.askForSpace("read the marks of "+id, func(ctx context.Context, c *client.Client) error {
		found = checksums{}
		printed, err := a.probe(ctx, c.Sandbox(id), "sums", markDir)
		for line := range strings.Lines(printed) {
			name, sum, _ := strings.Cut(strings.TrimSpace(line), " ")
			if strings.HasPrefix(name, filePrefix) { // an upload that was cut short has another name
				found[name] = sum
			}
		}
		if err != nil || a.base != pythonTag {
			return err
		}
		printed, err = a.python(ctx, c.Sandbox(id), "print(*"+markList+")")
		for mark := range strings.FieldsSeq(printed) {
			found[mark] = ""
		}
		return err
	})
	a.mu.Lock()
	defer a.mu.Unlock()
	maps.DeleteFunc(found, func(mark, _ string) bool { return a.void[mark] })
	return found, err
}

func (a *actor) probe(ctx context.Context, s *client.Sandbox, args ...string) (printed string, err error) {
	result, err := s.Exec(ctx, api.ExecRequest{Command: api.Command{Args: append([]string{"/probe"}, args...)}})
	if err == nil && result.ExitCode != 0 {
		a.fail("probe %v in %s: %+v", args, s.ID, result)
	}
	return result.Stdout, err
}

func (a *actor) python(ctx context.Context, s *client.Sandbox, code string) (printed string, err error) {
	result, err := s.Eval(ctx, api.EvalRequest{Code: code})
	if err == nil && (result.Error != nil || result.ExitCode != 0) {
		a.fail("eval %s in %s: %+v: %s", code, s.ID, result, *cmp.Or(result.Error, new("")))
	}
	return result.Stdout, err
}
