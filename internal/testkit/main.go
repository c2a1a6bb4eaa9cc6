package testkit

import (
	"context"
	"errors"
	"net"
	"testing"

	"go.uber.org/goleak"
)

// Main is the TestMain of every black-box package. It fails the run if a
// goroutine is left behind.
func Main(m *testing.M) {
	// Look-ups read the hosts file and reach no DNS server, whatever a test gets wrong.
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("tests make no DNS queries")
	}}
	goleak.VerifyTestMain(m)
}
