package testkit

import (
	"context"
	"errors"
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func WantCanceled(t *testing.T, got PeerReply) {
	t.Helper()
	if !errors.Is(got.Err, context.Canceled) {
		t.Errorf("got error %v, want context.Canceled", got.Err)
	}
}

// A PeerReply is what a caller got: a response, an error or both.
type PeerReply struct {
	Response *http.Response
	Body     string
	Err      error
}

// Finish reads the body of a reply from open, and closes it.
func (r PeerReply) Finish() PeerReply {
	if r.Err == nil {
		defer r.Response.Body.Close()
		body, err := io.ReadAll(r.Response.Body)
		r.Body, r.Err = string(body), err
	}
	return r
}

// A WantReply is what a caller should get.
type WantReply struct {
	Error   string // a pattern for the error of RoundTrip or of the body; if set, the rest is ignored
	Status  int    // 0 means 200
	Body    string
	Header  http.Header // only these keys are compared
	Trailer http.Header
}

// CutShort is the Error of a body that ends before its length.
const CutShort = "^unexpected EOF$"

func (want WantReply) Check(t testing.TB, got PeerReply) {
	t.Helper()
	switch {
	case errors.Is(got.Err, ErrPeerHang):
		t.Fatal(got.Err)
	case want.Error != "" && got.Err == nil:
		t.Errorf("got status %d and body %.80q, want an error matching %q", got.Response.StatusCode, got.Body, want.Error)
	case want.Error == CutShort && got.Err != io.ErrUnexpectedEOF:
		t.Errorf("got error %q, want io.ErrUnexpectedEOF itself", got.Err)
	case want.Error != "":
		if !regexp.MustCompile(want.Error).MatchString(got.Err.Error()) {
			t.Errorf("got error %q, want one matching %q", got.Err, want.Error)
		}
	case got.Err != nil:
		t.Errorf("after %d bytes of the body: %v", len(got.Body), got.Err)
	default:
		want.checkResponse(t, got)
	}
}

func (want WantReply) checkResponse(t testing.TB, got PeerReply) {
	t.Helper()
	if want.Status == 0 {
		want.Status = http.StatusOK
	}
	have := WantReply{Status: got.Response.StatusCode, Body: got.Body}
	if want.Header != nil {
		have.Header = http.Header{}
		for key := range want.Header {
			have.Header[key] = got.Response.Header[key]
		}
	}
	if len(got.Response.Trailer) > 0 {
		have.Trailer = got.Response.Trailer
	}
	if diff := cmp.Diff(want, have); diff != "" {
		t.Errorf("response (-want +got):\n%.2000s", diff)
	}
}

var AnyFailure = WantReply{Error: "."}
