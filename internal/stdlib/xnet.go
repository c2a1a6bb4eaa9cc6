package stdlib

import (
	"net/http"
	"reflect"
	"sync/atomic"
)

// xnetNames maps fields of http.HTTP2Config to their names in golang.org/x/net/http2's transport.
var xnetNames = map[string]string{
	"StrictMaxConcurrentRequests": "StrictMaxConcurrentStreams",
	"MaxDecoderHeaderTableSize":   "MaxDecoderHeaderTableSize",
	"MaxEncoderHeaderTableSize":   "MaxEncoderHeaderTableSize",
	"MaxReadFrameSize":            "MaxReadFrameSize",
	"SendPingTimeout":             "ReadIdleTimeout",
	"PingTimeout":                 "PingTimeout",
	"WriteByteTimeout":            "WriteByteTimeout",
	"CountError":                  "CountError",
}

// HTTP2Config returns src.HTTP2, with its zero fields filled in from what was
// set through http2.ConfigureTransports. Kubernetes' client turns
// health checks on that way, and losing them would leave a watch hanging.
func HTTP2Config(src *http.Transport) *http.HTTP2Config {
	xnet, ok := findXNetSettings(src)
	if !ok {
		return src.HTTP2
	}
	var config http.HTTP2Config
	if src.HTTP2 != nil {
		config = *src.HTTP2
	}
	for name, xnetName := range xnetNames {
		to := reflect.ValueOf(&config).Elem().FieldByName(name)
		from := xnet.FieldByName(xnetName)
		if to.IsZero() && from.IsValid() {
			to.Set(from.Convert(to.Type()))
		}
	}
	return &config
}

// findXNetSettings returns the struct that http2.ConfigureTransports gave its
// caller. Only private fields lead to it: altProto in Go 1.26, h2Config in 1.27.
// If they change it finds nothing, and TestFromCarriesXNetSettings fails.
func findXNetSettings(src *http.Transport) (reflect.Value, bool) {
	fields := reflect.ValueOf(src).Elem()
	v := fields.FieldByName("h2Config")
	if !v.IsValid() || v.IsZero() {
		v = fields.FieldByName("altProto")
	}
	for {
		switch {
		case v.Kind() == reflect.Interface:
			v = v.Elem()
		case v.CanAddr() && v.Type() == reflect.TypeFor[atomic.Value]():
			protocols, _ := (*atomic.Value)(v.Addr().UnsafePointer()).Load().(map[string]http.RoundTripper)
			v = reflect.ValueOf(protocols["https"])
		case v.Kind() == reflect.Struct && v.NumField() == 1:
			v = v.Field(0)
		case v.Kind() == reflect.Pointer && !v.IsNil():
			t := v.Type().Elem()
			return reflect.NewAt(t, v.UnsafePointer()).Elem(), t.PkgPath() == "golang.org/x/net/http2" && t.Name() == "Transport"
		default:
			return v, false
		}
	}
}
