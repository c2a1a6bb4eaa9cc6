package codec

// IsReset reports whether err says that the peer reset the connection.
// Plan 9 has no error value for that.
func IsReset(error) bool { return false }
