package socket

import (
	"net"
	"testing"

	"github.com/google/go-cmp/cmp"
)

type recordingConn struct {
	net.Conn
	writes []string
}

func (c *recordingConn) Write(p []byte) (int, error) {
	c.writes = append(c.writes, string(p))
	return len(p), nil
}

func TestGatheringOfRecords(t *testing.T) {
	const data, handshake = "\x17data", "\x16hello"
	for name, tc := range map[string]struct {
		expected      int
		records, want []string
	}{
		"data shares a write":   {3 * len(data), []string{data, data, data}, []string{data + data + data}},
		"nothing more expected": {0, []string{data, data}, []string{data, data}},
		// The rest of the data waits for the handshake, so it cannot flush it.
		"a handshake goes at once": {100, []string{data, handshake}, []string{data + handshake}},
	} {
		recorder := new(recordingConn)
		c := Wrap(recorder)
		c.expected.Store(int64(tc.expected))
		for _, record := range tc.records {
			c.Write([]byte(record))
		}
		if diff := cmp.Diff(tc.want, recorder.writes); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
