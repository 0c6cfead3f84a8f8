package api

// UpdateRequest changes when a sandbox times out, and what happens then. What
// is left out stays as it is.
type UpdateRequest struct {
	TTLSecs      *int64 `json:"ttl_secs,omitempty" doc:"0 for never"`
	DeadlineUnix *int64 `json:"deadline_unix,omitempty" doc:"0 for none"`
	OnTimeout    string `json:"on_timeout,omitempty" doc:"kill, suspend or auto. If it is left out, a new ttl_secs turns auto into kill"`
}
