package sandbox

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/forkd-go/forkd/api"
)

func TestOnlyATimeoutThatNobodyChoseIsAuto(t *testing.T) {
	m := openManager(t, Config{Timeouts: Timeouts{DefaultTTL: time.Hour}})
	minute, deadline := new(int64(60)), time.Now().Unix()+60
	source := func(workspace string, ttl int64, onTimeout string) *api.Sandbox {
		return &api.Sandbox{Workspace: workspace, CreateOptions: api.CreateOptions{TTLSecs: &ttl, OnTimeout: onTimeout}}
	}
	for name, c := range map[string]struct {
		given  api.CreateOptions
		source *api.Sandbox
		want   string
	}{
		"nothing":                          {want: "3600 auto"},
		"a time to live":                   {given: api.CreateOptions{TTLSecs: minute}, want: "60 kill"},
		"a deadline":                       {given: api.CreateOptions{DeadlineUnix: deadline}, want: "3600 auto"},
		"kill":                             {given: api.CreateOptions{OnTimeout: api.OnTimeoutKill}, want: "3600 kill"},
		"auto with a time to live":         {given: api.CreateOptions{TTLSecs: minute, OnTimeout: api.OnTimeoutAuto}, want: "60 auto"},
		"a fork of auto":                   {source: source("", 3600, api.OnTimeoutAuto), want: "3600 auto"},
		"a fork of auto, with its own ttl": {given: api.CreateOptions{TTLSecs: minute}, source: source("", 3600, api.OnTimeoutAuto), want: "60 kill"},
		"a fork of kill":                   {source: source("", 60, api.OnTimeoutKill), want: "60 kill"},
		"a fork of a workspace":            {source: source("work", 0, api.OnTimeoutKill), want: "3600 auto"},
	} {
		if c.source != nil {
			c.given = c.given.Inherit(*c.source)
		}
		r, err := m.newRecord(api.Operator, c.given)
		check(t, err)
		if got := fmt.Sprint(*r.Options.TTLSecs, " ", r.Options.OnTimeout); got != c.want {
			t.Errorf("%s: got %s, want %s", name, got, c.want)
		}
	}
}

func TestKeptSandboxesAreBounded(t *testing.T) {
	m := openManager(t, Config{Timeouts: Timeouts{KeepFor: 24 * time.Hour, MaxKept: 2}})
	suspended := func(id, why, onTimeout string, hoursAgo time.Duration) *Sandbox {
		kept := time.Now().Add(-hoursAgo * time.Hour).UnixNano()
		return addSandbox(t, m, id, record{Suspended: why, KeptNS: kept, Options: api.CreateOptions{TTLSecs: new(int64(60)), OnTimeout: onTimeout}})
	}
	left := func() (ids []string) {
		for _, s := range m.owned(api.Operator) {
			ids = append(ids, s.id)
		}
		return ids
	}
	suspended("a", byTimeout, api.OnTimeoutAuto, 2)
	suspended("b", byTimeout, api.OnTimeoutAuto, 3)
	suspended("c", byTimeout, api.OnTimeoutAuto, 1)
	suspended("on-purpose", byCall, api.OnTimeoutAuto, 50)
	suspended("told-to", byTimeout, api.OnTimeoutSuspend, 50)
	suspended("too-old", byTimeout, api.OnTimeoutAuto, 25)
	_, errNever := suspended("never", byTimeout, api.OnTimeoutAuto, 23).Update(t.Context(), api.UpdateRequest{TTLSecs: new(int64(0))})
	_, errDeadline := suspended("past-its-deadline", byTimeout, api.OnTimeoutAuto, 1).Update(t.Context(), api.UpdateRequest{DeadlineUnix: new(time.Now().Unix())})
	check(t, errors.Join(errNever, errDeadline))

	for _, s := range m.all() {
		s.expire()
	}
	if got, want := fmt.Sprint(left()), "[a b c never on-purpose told-to]"; got != want {
		t.Errorf("after their time: got %s, want %s", got, want)
	}
	m.trimKept(api.Operator)
	if got, want := fmt.Sprint(left()), "[a c never on-purpose told-to]"; got != want {
		t.Errorf("after their number: got %s, want %s", got, want)
	}
}
