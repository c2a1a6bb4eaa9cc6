package main

import (
	"crypto/tls"
	"errors"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/net/http/httpguts"
)

const usage = `sluice-compare sends the same load through http.DefaultTransport, a
well-configured net/http transport and sluice, and prints what each costs.

  sluice-compare [flags]        against a built-in server, in about 15 s
  sluice-compare [flags] URL    against your own endpoint

Flags may come before or after the URL.

  -c, -callers N     concurrent callers (4; built-in server: 64)
  -duration TIME     measured time for each client (3s; built-in server: 1s)
  -rate N            most requests a second, 0 for no limit (100; built-in server: 0)
  -timeout TIME      limit for one request (10s)
  -json              print the results as JSON

With a URL:

  -X, -method NAME   request method (GET, or POST with a body)
  -H, -header TEXT   "Name: value", or @FILE with one on each line; may be repeated
  -d, -body TEXT     request body, or @FILE
  -ca FILE           trust the certificates in this PEM or DER file, not the system's

Redirects are not followed. The exit status is 1 if a request failed or got a
5xx status, and 2 for a mistake on the command line.
`

// maxCallers keeps a slip of the finger from exhausting either machine.
const maxCallers = 10000

// options is the command line, checked, with its files read.
type options struct {
	url      *url.URL // nil for the built-in server
	method   string
	header   http.Header
	body     []byte
	tls      *tls.Config
	callers  int
	rate     int
	duration time.Duration
	timeout  time.Duration
	json     bool
}

var (
	endpointDefaults = options{callers: 4, rate: 100, duration: 3 * time.Second, timeout: 10 * time.Second}
	builtInDefaults  = options{callers: 64, duration: time.Second, timeout: 10 * time.Second}
)

// A flagSpec is one flag that takes a value.
type flagSpec struct {
	names    []string
	needsURL bool
	set      func(o *options, value string) error
}

var flagSpecs = []flagSpec{
	{[]string{"callers", "c"}, false, func(o *options, v string) error { return parseCount(&o.callers, v, 1, maxCallers) }},
	{[]string{"rate"}, false, func(o *options, v string) error { return parseCount(&o.rate, v, 0, 1e9) }},
	{[]string{"duration"}, false, func(o *options, v string) error { return parseTime(&o.duration, v) }},
	{[]string{"timeout"}, false, func(o *options, v string) error { return parseTime(&o.timeout, v) }},
	{[]string{"method", "X"}, true, (*options).setMethod},
	{[]string{"header", "H"}, true, (*options).addHeader},
	{[]string{"body", "d"}, true, (*options).setBody},
	{[]string{"ca", "cacert"}, true, (*options).setRoots},
}

// parseOptions tells notes of anything that it changes in the user's input.
func parseOptions(args []string, notes io.Writer) (*options, error) {
	// The defaults depend on the URL, which may come last, so flags are
	// collected first and applied afterwards.
	type given struct {
		flagSpec
		name, value string
	}
	var givens []given
	flags := flag.NewFlagSet("", flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	asJSON := flags.Bool("json", false, "")
	for _, spec := range flagSpecs {
		for _, name := range spec.names {
			flags.Func(name, "", func(value string) error {
				givens = append(givens, given{spec, name, value})
				return nil
			})
		}
	}
	var urls []string
	for ; ; args = flags.Args()[1:] {
		if err := flags.Parse(args); err != nil {
			return nil, err
		}
		if flags.NArg() == 0 {
			break
		}
		urls = append(urls, flags.Arg(0))
	}

	o := builtInDefaults
	if len(urls) > 1 {
		return nil, fmt.Errorf("want one URL, got %d arguments; put quotes round a value that has spaces", len(urls))
	}
	if len(urls) == 1 {
		o = endpointDefaults
		if err := o.setURL(urls[0]); err != nil {
			return nil, err
		}
	}
	o.json, o.header = *asJSON, http.Header{}
	for _, g := range givens {
		if g.needsURL && o.url == nil {
			return nil, fmt.Errorf("-%s needs a URL", g.name)
		}
		if err := g.set(&o, g.value); err != nil {
			return nil, fmt.Errorf("-%s: %w", g.name, err)
		}
	}
	if o.method == "" {
		o.method = http.MethodGet
		if o.body != nil {
			o.method = http.MethodPost
		}
	}
	o.labelJSONBody(notes)
	return &o, nil
}

func (o *options) setURL(text string) error {
	text = strings.TrimSpace(text)
	if !strings.Contains(text, "://") {
		return errors.New("the URL must start with http:// or https://")
	}
	u, err := url.Parse(text)
	if err != nil {
		return fmt.Errorf("bad URL: %w", errors.Unwrap(err)) // the wrapper would repeat a password
	}
	if !slices.Contains([]string{"http", "https"}, u.Scheme) {
		return fmt.Errorf("the URL must start with http:// or https://, not %s://", u.Scheme)
	}
	if u.Hostname() == "" {
		return errors.New("the URL has no host")
	}
	if port := u.Port(); port != "" {
		if err := parseCount(new(int), port, 1, 65535); err != nil {
			return fmt.Errorf("bad port in the URL: %w", err)
		}
	}
	// A browser would encode these; sent as typed they break the request line.
	u.RawQuery = strings.ReplaceAll(u.RawQuery, " ", "%20")
	o.url = u
	return nil
}

func (o *options) setMethod(name string) error {
	if !httpguts.ValidHeaderFieldName(name) { // both are tokens
		return fmt.Errorf("%q is not an HTTP method", name)
	}
	o.method = strings.ToUpper(name)
	return nil
}

func parseCount(dst *int, text string, least, most int) (err error) {
	*dst, err = strconv.Atoi(text)
	if err != nil || *dst < least || *dst > most {
		return fmt.Errorf("want a whole number from %d to %d, got %q", least, most, text)
	}
	return nil
}

func parseTime(dst *time.Duration, text string) (err error) {
	*dst, err = time.ParseDuration(text)
	if err != nil || *dst <= 0 {
		return fmt.Errorf("want a positive time with a unit, such as 500ms or 5s, got %q", text)
	}
	return nil
}
