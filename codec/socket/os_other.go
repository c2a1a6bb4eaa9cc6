//go:build !unix

package socket

import "github.com/sluice/sluice/codec"

func peerIsGone(err error) bool { return codec.IsReset(err) }

func (*Conn) restoreNonblocking() {}
