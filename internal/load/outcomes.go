package load

import (
	"errors"
	"net"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
)

// maxErrorKinds bounds the distinct messages that Outcomes keeps apart.
const maxErrorKinds = 8

// Outcomes counts how requests ended, those of the warm-up included.
type Outcomes struct {
	Statuses map[int]int64    `json:"statuses"` // complete responses, by status code
	Errors   map[string]int64 `json:"errors"`   // failures, by message
}

func newOutcomes() Outcomes {
	return Outcomes{Statuses: map[int]int64{}, Errors: map[string]int64{}}
}

func (o Outcomes) addErrors(message string, n int64) {
	if o.Errors[message] == 0 && len(o.Errors) >= maxErrorKinds {
		message = "other errors"
	}
	o.Errors[message] += n
}

func (o Outcomes) merge(other Outcomes) {
	for status, n := range other.Statuses {
		o.Statuses[status] += n
	}
	for message, n := range other.Errors {
		o.addErrors(message, n)
	}
}

// A tally gathers Outcomes from many goroutines, without a lock for successes.
type tally struct {
	statuses [1000]atomic.Int64

	mu       sync.Mutex
	failures Outcomes
}

func (t *tally) record(status int, err error) {
	if err == nil && (status < 0 || status >= len(t.statuses)) {
		err = errors.New("status code is not three digits")
	}
	if err == nil {
		t.statuses[status].Add(1)
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.failures.Errors == nil {
		t.failures = newOutcomes()
	}
	t.failures.addErrors(Describe(err), 1)
}

func (t *tally) outcomes() Outcomes {
	o := newOutcomes()
	o.merge(t.failures)
	for status := range t.statuses {
		if n := t.statuses[status].Load(); n > 0 {
			o.Statuses[status] = n
		}
	}
	return o
}

// Describe returns err's message without the URL and the local port, so that
// failures with one cause read the same.
func Describe(err error) string {
	if e, ok := errors.AsType[*url.Error](err); ok {
		err = e.Err
	}
	if e, ok := errors.AsType[*net.OpError](err); ok && e.Source != nil {
		return strings.Replace(err.Error(), e.Source.String()+"->", "", 1)
	}
	return err.Error()
}
