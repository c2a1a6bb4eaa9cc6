//go:build !unix || aix || sluice_portable

package socket

import "errors"

// bareIO is never made on these systems: every connection is watched.
type bareIO struct{}

func newBareIO(*Conn) *bareIO { return nil }

func (*bareIO) startPreviews()                     {}
func (*bareIO) sendCapacity() int                  { return 0 }
func (*bareIO) read([]byte, readMode) (int, error) { return 0, errors.ErrUnsupported }
func (*bareIO) write([]byte) (int, error)          { return 0, errors.ErrUnsupported }
func (*bareIO) await(Sender) (wasQuiet bool)       { return false }
