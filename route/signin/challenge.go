package signin

import (
	"net/http"
	"strings"
)

// A challenge is one scheme that a proxy offers (RFC 9110, section 11.3).
type challenge struct {
	scheme string
	items  []string // what follows the scheme: one token, or parameters
}

type challenges []challenge

// challengesOf splits the Proxy-Authenticate fields of a 407. Commas separate
// both challenges and their parameters, so a challenge begins at each item
// whose first word is not followed by "=".
func challengesOf(header http.Header) (all challenges) {
	for _, field := range header.Values("Proxy-Authenticate") {
		for field != "" {
			var item string
			item, field = cutItem(field)
			word := item
			if end := strings.IndexAny(item, " \t="); end >= 0 {
				word = item[:end]
			}
			rest := strings.TrimSpace(item[len(word):])
			if word != "" && !strings.HasPrefix(rest, "=") {
				all = append(all, challenge{scheme: word})
				item = rest
			}
			if item != "" && len(all) > 0 {
				last := &all[len(all)-1]
				last.items = append(last.items, item)
			}
		}
	}
	return all
}

// cutItem splits list at its first comma outside quotes.
func cutItem(list string) (item, rest string) {
	quoted := false
	for i := 0; i < len(list); i++ {
		switch {
		case list[i] == '"':
			quoted = !quoted
		case list[i] == '\\' && quoted:
			i++
		case list[i] == ',' && !quoted:
			return strings.TrimSpace(list[:i]), list[i+1:]
		}
	}
	return strings.TrimSpace(list), ""
}

// find returns the first challenge of a scheme.
func (all challenges) find(scheme string) (_ challenge, offered bool) {
	for _, c := range all {
		if c.is(scheme) {
			return c, true
		}
	}
	return challenge{}, false
}

func (c challenge) is(scheme string) bool { return strings.EqualFold(c.scheme, scheme) }

func (c challenge) text() string { return strings.Join(c.items, ", ") }

// param returns a copy of a parameter's value, without its quoting.
func (c challenge) param(name string) string {
	for _, item := range c.items {
		key, value, _ := strings.Cut(item, "=")
		if strings.EqualFold(strings.TrimSpace(key), name) {
			return unquote(strings.TrimSpace(value))
		}
	}
	return ""
}

func unquote(value string) string {
	var plain strings.Builder
	for i := 0; i < len(value); i++ {
		if value[i] == '"' {
			continue
		}
		if value[i] == '\\' && i+1 < len(value) {
			i++
		}
		plain.WriteByte(value[i])
	}
	return plain.String()
}
