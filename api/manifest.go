package api

// ManifestName is the name of the last member of a bundle of changes. The
// member holds a ChangeManifest as JSON.
const ManifestName = "manifest.json"

// A ChangeManifest tells a client how to make a sandbox's changes in a local
// directory without overwriting the changes that were made there.
type ChangeManifest struct {
	Changes Changes `json:"changes"`
	// Entries lists a directory before its content.
	Entries []ChangeEntry `json:"entries"`
}

// A ChangeEntry describes one path that the sandbox has changed.
type ChangeEntry struct {
	Path     []byte   `json:"path" doc:"Relative to the directory. It need not be UTF-8"`
	State    string   `json:"state" doc:"What the sandbox has: absent, dir, or file, exec or link with a colon and the SHA-256 of the content or the target"`
	Mode     uint32   `json:"mode" doc:"The permissions in the sandbox"`
	Member   string   `json:"member,omitempty" doc:"The member of the bundle that holds the content or the target"`
	Replaces []string `json:"replaces,omitempty" doc:"The local states that hold no local change"`
	OldModes []uint32 `json:"old_modes,omitempty" doc:"The earlier permissions, if the sandbox has changed them"`
	Synced   bool     `json:"synced,omitempty" doc:"The local directory has had this version, so a local change is no conflict and stays"`
	Applied  bool     `json:"applied,omitempty" doc:"An earlier apply has made this change, so only a forced apply makes it again"`
}

// AppliedRequest reports the entries that a client has applied.
type AppliedRequest struct {
	Entries []ChangeEntry `json:"entries"`
}
