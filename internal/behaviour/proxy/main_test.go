package proxy_test

import (
	"testing"

	"github.com/sluice/sluice/internal/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }
