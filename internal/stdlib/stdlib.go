// Package stdlib reads what the standard library keeps private. It is the only
// package that does. Each function checks what it assumes, and finds nothing if
// a Go release has changed that, so sluice loses a convenience and a test fails.
package stdlib

import (
	"context"
	"io"
	"net"
	"reflect"
	"unsafe"
)

// A closure is how the compiler lays out a method value with a pointer receiver.
type closure struct {
	code     uintptr
	receiver unsafe.Pointer
}

func closureOf[F any](f F) *closure { return *(**closure)(unsafe.Pointer(&f)) }

// DialerOf returns d if dial is the method value d.DialContext, and otherwise nil.
func DialerOf(dial func(context.Context, string, string) (net.Conn, error)) *net.Dialer {
	sample := new(net.Dialer)
	known := closureOf(sample.DialContext)
	if dial == nil || closureOf(dial).code != known.code || known.receiver != unsafe.Pointer(sample) {
		return nil
	}
	return (*net.Dialer)(closureOf(dial).receiver)
}

// Same reports whether two addressable values of one type are identical.
// Unlike ==, it works on functions, maps and slices, which it compares by address.
func Same(a, b reflect.Value) bool {
	if kind := a.Kind(); kind == reflect.Func || kind == reflect.Map || kind == reflect.Slice {
		return *(*unsafe.Pointer)(a.Addr().UnsafePointer()) == *(*unsafe.Pointer)(b.Addr().UnsafePointer())
	}
	return a.Equal(b)
}

// UntrackedBody returns the body inside the wrapper that an http.Transport puts
// on a request before it offers that to a registered protocol.
func UntrackedBody(body io.ReadCloser) (_ io.ReadCloser, ok bool) {
	v := reflect.ValueOf(body)
	if v.Kind() != reflect.Pointer {
		return nil, false
	}
	if t := v.Type().Elem(); t.Name() != "readTrackingBody" || t.PkgPath() != "net/http" {
		return nil, false
	}
	inner := v.Elem().Field(0)
	if !inner.CanInterface() {
		return nil, false
	}
	return reflect.TypeAssert[io.ReadCloser](inner)
}
