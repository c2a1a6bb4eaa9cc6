//go:build !unix || sluice_portable

package socket

import "errors"

// rawIO is never made on these systems: every connection is watched.
type rawIO struct{}

func newRawIO(*Conn) *rawIO { return nil }

func (*rawIO) sendCapacity() int         { return 0 }
func (*rawIO) read([]byte) (int, error)  { return 0, errors.ErrUnsupported }
func (*rawIO) write([]byte) (int, error) { return 0, errors.ErrUnsupported }
