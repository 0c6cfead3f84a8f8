package proc

import (
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// Cgroup returns the path of the cgroup that has the child and its descendants.
func (c *Child) Cgroup() string { return c.cgroup }

// Threads returns the ids of the workload's threads, by the cgroup that has them.
// It leaves out the cgroups that are empty.
func (t *Table) Threads() (map[string][]int, error) {
	threads := map[string][]int{}
	err := filepath.WalkDir(workloadDir, func(dir string, entry fs.DirEntry, err error) error {
		if err != nil && dir == workloadDir {
			return err
		}
		if err != nil || !entry.IsDir() {
			return nil // a command's cgroup goes when it ends
		}
		listed, _ := os.ReadFile(dir + "/cgroup.threads")
		for field := range strings.FieldsSeq(string(listed)) {
			if id, err := strconv.Atoi(field); err == nil {
				threads[dir] = append(threads[dir], id)
			}
		}
		return nil
	})
	return threads, err
}
