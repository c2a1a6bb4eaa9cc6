package testkit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

// AssertErrorType requires err itself, not something that it wraps, to be an E.
func AssertErrorType[E error](t *testing.T, err error) E {
	t.Helper()
	typed, ok := err.(E)
	if !ok {
		t.Fatalf("error is a %T (%v), want a %T", err, err, typed)
	}
	return typed
}

func AssertErrorIs(t *testing.T, err, target error) {
	t.Helper()
	if !errors.Is(err, target) {
		t.Errorf("error = %v, want one that matches %v", err, target)
	}
}

func AssertTimeout(t *testing.T, err error) {
	t.Helper()
	AssertEqual(t, fmt.Sprintf("Timeout() of %q", err), AssertErrorType[net.Error](t, err).Timeout(), true)
	AssertErrorIs(t, err, context.DeadlineExceeded)
}

func SkipWithoutPOSIXErrors(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("Windows has other error numbers and texts")
	}
}

// Must is for set-up steps that fail only if the test itself is wrong.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func WantTimeoutError(t *testing.T, err error) {
	t.Helper()
	if timeout, ok := err.(net.Error); !ok || !timeout.Timeout() || !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v (%[1]T), want a timeout that matches context.DeadlineExceeded", err)
	}
}

// MustEqual ends the test if got differs from want, since the later steps of
// a transcript build on the earlier ones.
func MustEqual[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Fatalf("%s (-want +got):\n%s", what, diff)
	}
}

// AssertEqual reports a difference. Nil and empty maps and slices are equal.
func AssertEqual[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// AssertErrorText reports an error that is nil or lacks phrase.
func AssertErrorText(t testing.TB, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("error = %v, want one that says %q", err, phrase)
	}
}

// ReadExactly reads as many bytes as want has, and compares them.
func ReadExactly(t testing.TB, r io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); err != nil || string(got) != want {
		t.Fatalf("read %q, %v; want %q", got[:n], err, want)
	}
}

// A Journal collects lines from many goroutines.
type Journal struct {
	mu    sync.Mutex
	lines []string
}

func (j *Journal) Add(format string, args ...any) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.lines = append(j.lines, fmt.Sprintf(format, args...))
}

func (j *Journal) All() []string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.lines)
}
