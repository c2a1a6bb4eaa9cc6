package differential_test

import (
	"fmt"
	"go/version"
	"maps"
	"runtime"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	. "github.com/sluice/sluice/internal/testkit"
)

// An effect is a way in which sluice can differ from net/http.
type effect string

const (
	fails     effect = "sluice fails"
	otherBody effect = "the status or body differs"
	otherHead effect = "only the head differs"
	repeats   effect = "sluice sends a POST more often"
	cuts      effect = "sluice does not finish an upload"
)

type difference struct {
	effect effect
	detail string
}

// differences lists where sluice did worse than net/http, or answered
// differently. Where net/http failed, sluice is free to do better.
func differences(standard, got transcript) (found []difference) {
	note := func(e effect, format string, args ...any) {
		found = append(found, difference{e, fmt.Sprintf(format, args...)})
	}
	for _, path := range slices.Sorted(maps.Keys(standard.results)) {
		want, have := standard.results[path], got.results[path]
		if want.err != nil {
			continue
		}
		diff := cmp.Diff(want.view, have.view, cmpopts.EquateEmpty())
		switch {
		case have.err != nil:
			note(fails, "%s: %v; net/http got %q", path, have.err, want.view.Status)
		case have.view.StatusCode != want.view.StatusCode || have.view.Body != want.view.Body:
			note(otherBody, "%s (-net/http +sluice):\n%.1500s", path, diff)
		case diff != "":
			note(otherHead, "%s (-net/http +sluice):\n%.1500s", path, diff)
		case have.runs > want.runs:
			note(repeats, "%s: %d times, against %d", path, have.runs, want.runs)
		}
	}
	for _, upload := range standard.uploads {
		if !slices.Contains(got.uploads, upload) {
			note(cuts, "%s", upload)
		}
	}
	return found
}

// onReferenceGo is true on the release that the scenes were written against. A
// later net/http may refuse a scene or come to agree with sluice, and neither
// is a fault of sluice's.
var onReferenceGo = version.Lang(runtime.Version()) == "go1.26"

// compare plays sc with both transports and reports every difference that is
// not deliberate. It returns false if net/http failed too, so that the scene
// showed nothing.
func (sc scene) compare(t *testing.T, m Mode) (telling bool) {
	standard := sc.play(t, m, netHTTP)
	found := differences(standard, sc.play(t, m, ours))
	listed := findDeliberate(sc.name)
	if listed.effect != "" && len(found) == 0 && standard.completed() && onReferenceGo {
		t.Errorf("there is no difference, but one is listed as deliberate: %s", listed.reason)
	}
	found = slices.DeleteFunc(found, func(d difference) bool { return d.effect == listed.effect })
	if len(found) > 0 {
		t.Errorf("%s (first of %d differences): %s", found[0].effect, len(found), found[0].detail)
	}
	return standard.completed()
}

// completed reports whether any of the scene's own requests succeeded.
func (tr transcript) completed() bool {
	for path, r := range tr.results {
		if path != afterwards && r.err == nil {
			return true
		}
	}
	return false
}

// mustCompare is compare for a scene that net/http must complete.
func (sc scene) mustCompare(t *testing.T, m Mode) {
	if !sc.compare(t, m) && onReferenceGo {
		t.Error("net/http does not complete this scene, so it tests nothing")
	}
}

// compareAll runs mustCompare for each of scenes in each of modes.
func compareAll(t *testing.T, scenes []scene, modes ...Mode) {
	for _, sc := range scenes {
		t.Run(sc.name, func(t *testing.T) { EachMode(t, sc.mustCompare, modes...) })
	}
}
