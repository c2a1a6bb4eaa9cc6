package exchange_test

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"reflect"
	"testing"

	"github.com/sluice/sluice"
	. "github.com/sluice/sluice/internal/testkit"
)

// exportedFields returns the exported fields of the struct that p points to, by name.
func exportedFields[T any](p *T) map[string]reflect.Value {
	fields := map[string]reflect.Value{}
	for field, value := range reflect.ValueOf(p).Elem().Fields() {
		if field.IsExported() {
			fields[field.Name] = value
		}
	}
	return fields
}

// fillField gives v a value that is not zero. Numbers differ from one call to
// the next, so that crossed fields show.
func fillField(t *testing.T, v reflect.Value, next *int64) {
	*next++
	switch v.Kind() {
	case reflect.Bool:
		v.SetBool(true)
	case reflect.Int, reflect.Int64:
		v.SetInt(*next)
	case reflect.String:
		v.SetString("h2")
	case reflect.Func:
		v.Set(reflect.MakeFunc(v.Type(), func([]reflect.Value) []reflect.Value { panic("a copy called a hook") }))
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
	case reflect.Map:
		key, value := reflect.New(v.Type().Key()).Elem(), reflect.New(v.Type().Elem()).Elem()
		fillField(t, key, next)
		fillField(t, value, next)
		v.Set(reflect.MakeMap(v.Type()))
		v.SetMapIndex(key, value)
	case reflect.Interface:
		v.Set(reflect.ValueOf(new(net.Resolver)))
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		switch p := v.Interface().(type) {
		case *tls.Config:
			p.ServerName = "example.test"
		case *http.Protocols:
			p.SetUnencryptedHTTP2(true)
		case *net.Dialer:
			p.Timeout = 1
		case *http.HTTP2Config:
			for _, field := range exportedFields(p) {
				fillField(t, field, next)
			}
		}
	default:
		t.Fatalf("no value to give a %v", v.Type())
	}
}

func filledTransport[T http.Transport | sluice.Transport](t *testing.T) *T {
	p, next := new(T), int64(0)
	for _, field := range exportedFields(p) {
		fillField(t, field, &next)
	}
	return p
}

// carried reports whether got is a copy of want. Functions need only be both set.
func carried(got, want reflect.Value) bool {
	if !got.IsValid() || got.Type() != want.Type() || got.IsZero() != want.IsZero() {
		return false
	}
	switch want.Kind() {
	case reflect.Func:
		return true
	case reflect.Map, reflect.Slice:
		return got.Len() == want.Len()
	}
	if config, ok := want.Interface().(*http.HTTP2Config); ok {
		copied := exportedFields(got.Interface().(*http.HTTP2Config))
		for name, field := range exportedFields(config) {
			if !carried(copied[name], field) {
				return false
			}
		}
		return true
	}
	return reflect.DeepEqual(got.Interface(), want.Interface())
}

func assertCarried(t *testing.T, got, want map[string]reflect.Value) {
	t.Helper()
	for name, field := range want {
		if !carried(got[name], field) {
			t.Errorf("%s was not carried over", name)
		}
	}
	for _, name := range []string{"TLSClientConfig", "TLSNextProto", "ProxyConnectHeader", "HTTP2", "Protocols"} {
		if got[name].Pointer() == want[name].Pointer() {
			t.Errorf("%s is shared with the original", name)
		}
	}
}

// This fails when a Go release adds a field to http.Transport.
func TestFromCarriesEveryField(t *testing.T) {
	source := filledTransport[http.Transport](t)
	got, want := exportedFields(sluice.From(source)), exportedFields(source)
	delete(want, "Dial")
	delete(want, "DialTLS")
	assertCarried(t, got, want)
}

func TestCloneCarriesEveryField(t *testing.T) {
	source := filledTransport[sluice.Transport](t)
	assertCarried(t, exportedFields(source.Clone()), exportedFields(source))
}

func TestCopyOfTheZeroValueIsZero(t *testing.T) {
	for name, field := range exportedFields(new(sluice.Transport).Clone()) {
		AssertEqual(t, name+" is zero", field.IsZero(), true)
	}
}

// Booleans and functions cannot be told apart when all are set.
func TestCopiesDoNotCrossFields(t *testing.T) {
	for name := range exportedFields(new(http.Transport)) {
		if name == "Dial" || name == "DialTLS" {
			continue
		}
		source := new(http.Transport)
		fillField(t, exportedFields(source)[name], new(int64))
		if exportedFields(sluice.From(source).Clone())[name].IsZero() {
			t.Errorf("%s alone was not carried over", name)
		}
	}
}

func TestFromAdaptsDeprecatedDialers(t *testing.T) {
	failure := func(text string) func(string, string) (net.Conn, error) {
		return func(network, addr string) (net.Conn, error) {
			return nil, errors.New(text + " " + network + " " + addr)
		}
	}
	old := &http.Transport{}
	exportedFields(old)["Dial"].Set(reflect.ValueOf(failure("Dial")))
	exportedFields(old)["DialTLS"].Set(reflect.ValueOf(failure("DialTLS")))
	addr := RefusingAddr(t)
	check := func(scheme, want string) {
		tr := sluice.From(old)
		defer tr.Close()
		AssertErrorText(t, RoundTripError(t, tr, NewRequest(t, "GET", scheme+"://"+addr, nil)), want)
	}
	check("http", "Dial tcp "+addr)
	check("https", "DialTLS tcp "+addr)

	old.DialContext = func(context.Context, string, string) (net.Conn, error) { return nil, errors.New("newer") }
	old.DialTLSContext = old.DialContext
	check("http", "newer")
	check("https", "newer")
}

// net/http rewrites TLSNextProto and TLSClientConfig at first use, and in Clone.
func TestFromATransportThatHasBeenUsed(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		s := StartServer(t, m, ReplyProto)
		old := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: CA.Roots}, ForceAttemptHTTP2: true}
		defer old.CloseIdleConnections()
		Get(t, &http.Client{Transport: old}, s.URL)
		for _, source := range []*http.Transport{old, old.Clone()} {
			tr := sluice.From(source)
			defer tr.Close()
			AssertEqual(t, "protocol", Get(t, &http.Client{Transport: tr}, s.URL), m.Proto())
		}
	}, HTTPS1, H2)
}

func TestCloneHasAPoolOfItsOwn(t *testing.T) {
	EachMode(t, func(t *testing.T, m Mode) {
		f := NewFixture(t, m, ReplyPeer)
		first := Get(t, f.Client, f.URL)
		clone := f.Transport.Clone()
		if Get(t, &http.Client{Transport: clone}, f.URL) == first {
			t.Error("the clone used the original's connection")
		}
		clone.Close()
		AssertEqual(t, "the original's connection", Get(t, f.Client, f.URL), first)
	})
}

func TestNewMatchesDefaultTransport(t *testing.T) {
	got := exportedFields(sluice.New())
	want := exportedFields(http.DefaultTransport.(*http.Transport))
	for _, name := range []string{"Proxy", "ForceAttemptHTTP2", "TLSHandshakeTimeout", "ExpectContinueTimeout"} {
		AssertEqual(t, name+" matches", carried(got[name], want[name]), true)
	}
	AssertEqual(t, "DialContext is nil", got["DialContext"].IsNil(), true)
}
