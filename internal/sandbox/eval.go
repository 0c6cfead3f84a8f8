package sandbox

import (
	"context"
	"time"

	"github.com/forkd-go/forkd/api"
	"github.com/forkd-go/forkd/internal/guest/proto"
	"github.com/forkd-go/forkd/internal/sandbox/machine"
)

// Eval runs Python and collects its output. Cancelling ctx interrupts it.
func (s *Sandbox) Eval(ctx context.Context, r api.EvalRequest) (api.EvalResult, error) {
	var output api.Collector
	result, err := s.eval(ctx, r, false, output.Add)
	output.Truncated = output.Truncated || result.Truncated
	result.Output = output.Output()
	return result, err
}

// EvalStream runs Python, and emits its output and charts as they come.
func (s *Sandbox) EvalStream(ctx context.Context, r api.EvalRequest, emit Emitter) (api.EvalResult, error) {
	return s.eval(ctx, r, true, emit)
}

func (s *Sandbox) eval(ctx context.Context, r api.EvalRequest, streamed bool, emit Emitter) (api.EvalResult, error) {
	fallback := bufferedTimeout
	if streamed {
		fallback = 0
	}
	timeout, err := seconds("timeout_secs", r.TimeoutSecs, fallback)
	if err != nil {
		return api.EvalResult{}, err
	}
	request := proto.Eval{Code: r.Code, TimeoutMS: timeout.Milliseconds(), Displays: streamed}
	var limit time.Duration
	if !streamed {
		limit = grace(request.TimeoutMS)
	}
	defer s.manager.metrics.observeExec(kindEval, time.Now())
	var reply proto.EvalResult
	err = s.use(ctx, limit, func(ctx context.Context, m *machine.Machine) (err error) {
		reply, err = follow[proto.EvalResult](ctx, m, proto.OpEval, request, nil, emit)
		return err
	})
	result := api.EvalResult{
		Result: reply.Result, Output: api.Output{Truncated: reply.Truncated},
		Exit: describeExit(proto.Exit{Code: reply.ExitCode, TimedOut: reply.TimedOut}),
	}
	if reply.Error != "" {
		result.Error = &reply.Error
	}
	return result, err
}

// Interrupt raises KeyboardInterrupt in the eval that is running, if any.
func (s *Sandbox) Interrupt(ctx context.Context) error {
	return s.call(ctx, proto.OpInterrupt, nil, nil)
}
