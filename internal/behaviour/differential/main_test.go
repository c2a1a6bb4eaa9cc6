package differential_test

import (
	"io"
	"log"
	"testing"

	"github.com/sluice/sluice/internal/testkit"
)

func TestMain(m *testing.M) {
	log.SetOutput(io.Discard) // net/http logs many of the oddities
	testkit.Main(m)
}
