package codec

import (
	"errors"
	"syscall"
)

// IsReset reports whether err says that the peer reset the connection.
func IsReset(err error) bool { return errors.Is(err, syscall.WSAECONNRESET) }
