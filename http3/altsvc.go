package http3

import (
	"errors"
	"iter"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	// defaultMaxAge is for an advertisement with no ma parameter (RFC 7838, section 3.1).
	defaultMaxAge = 24 * time.Hour
	// maxServices bounds what is kept of one advertisement.
	maxServices = 4
	maxHostName = 254
)

// An endpoint is where an origin speaks HTTP/3.
type endpoint struct {
	host string // empty for the origin's own
	port string
}

// A service is an advertised endpoint.
type service struct {
	endpoint
	maxAge time.Duration
}

// parseAltSvc returns the HTTP/3 services in Alt-Svc fields (RFC 7838, section 3),
// best first. It skips what it cannot read, and ok is false if that is everything.
func parseAltSvc(fields []string) (services []service, ok bool) {
	for _, field := range fields {
		for item := range splitUnquoted(field, ',') {
			if strings.EqualFold(strings.TrimSpace(item), "clear") {
				return nil, true
			}
			protocol, s, valid := parseService(item)
			ok = ok || valid
			if valid && protocol == alpn && s.maxAge > 0 && len(services) < maxServices {
				services = append(services, s)
			}
		}
	}
	return services, ok
}

// parseService reads an item such as `h3=":443"; ma=60`.
func parseService(item string) (protocol string, s service, ok bool) {
	s.maxAge = defaultMaxAge
	for part := range splitUnquoted(item, ';') {
		name, value, _ := strings.Cut(part, "=")
		name = strings.TrimSpace(name)
		switch {
		case protocol == "":
			protocol = name
			s.endpoint, ok = parseEndpoint(unquote(value))
		case strings.EqualFold(name, "ma"):
			s.maxAge, ok = parseSeconds(unquote(value))
		}
		if !ok {
			break
		}
	}
	return protocol, s, ok
}

// parseEndpoint returns copies, so that the cache does not keep a response's head alive.
func parseEndpoint(authority string) (endpoint, bool) {
	host, port, err := net.SplitHostPort(authority)
	if err != nil || !validPort(port) || host != "" && !validHost(host) {
		return endpoint{}, false
	}
	return endpoint{strings.Clone(strings.ToLower(host)), strings.Clone(strings.TrimLeft(port, "0"))}, true
}

// validHost reports whether host is an IP or could be a DNS name.
func validHost(host string) bool {
	if host == "" || len(host) > maxHostName {
		return false
	}
	if _, err := netip.ParseAddr(host); err == nil {
		return true
	}
	const allowed = "abcdefghijklmnopqrstuvwxyz0123456789-._"
	return !strings.ContainsFunc(strings.ToLower(host), func(r rune) bool {
		return r < utf8.RuneSelf && !strings.ContainsRune(allowed, r)
	})
}

// parseSeconds reads delta-seconds. One that is too large stands for the largest (RFC 9111, section 1.2.2).
func parseSeconds(text string) (time.Duration, bool) {
	n, err := strconv.ParseUint(text, 10, 31)
	return time.Duration(n) * time.Second, err == nil || errors.Is(err, strconv.ErrRange)
}

// splitUnquoted splits text at each separator that is outside a quoted string.
func splitUnquoted(text string, separator byte) iter.Seq[string] {
	return func(yield func(string) bool) {
		start := 0
		quoted := false
		for i := 0; i < len(text); i++ {
			switch {
			case quoted && text[i] == '\\':
				i++
			case text[i] == '"':
				quoted = !quoted
			case !quoted && text[i] == separator:
				if !yield(text[start:i]) {
					return
				}
				start = i + 1
			}
		}
		yield(text[start:])
	}
}

// unquote returns the value of a token or a quoted string.
func unquote(text string) string {
	text = strings.TrimSpace(text)
	if len(text) < 2 || text[0] != '"' || text[len(text)-1] != '"' {
		return text
	}
	var value []byte
	for i := 1; i < len(text)-1; i++ {
		if text[i] == '\\' {
			i++
		}
		value = append(value, text[i])
	}
	return string(value)
}
