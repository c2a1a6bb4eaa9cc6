// Package brotli lets a [sluice.Transport] ask for and decode responses in
// the "br" content coding. It is a module of its own, so that other programs
// do not depend on a Brotli library.
//
//	t := sluice.New()
//	t.Decoders = append(t.Decoders, brotli.Decoder())
package brotli

import (
	"io"

	"github.com/andybalholm/brotli"

	"github.com/sluice/sluice"
)

// Decoder returns the decoder for the "br" content coding. It starts no
// goroutine. A window is at most 16 MiB: a response in the large-window
// format, which is not part of "br", fails.
func Decoder() sluice.Decoder {
	return sluice.Decoder{Encoding: "br", NewReader: func(compressed io.Reader) (io.ReadCloser, error) {
		return io.NopCloser(brotli.NewReader(compressed)), nil
	}}
}
