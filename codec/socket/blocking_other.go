//go:build !unix

package socket

func (*Conn) restoreNonblocking() {}
