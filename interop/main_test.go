//go:build linux

package interop

import (
	"log"
	"os"
	"testing"

	"go.uber.org/goleak"
)

// site is what every server serves.
var site *siteFiles

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "sluice-interop")
	if err != nil {
		log.Fatal(err)
	}
	cleanUp := func(code int) {
		os.RemoveAll(dir)
		os.Exit(code)
	}
	site, err = writeSite(dir)
	if err != nil {
		log.Print(err)
		cleanUp(1)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(cleanUp))
}
