package differential_test

import "slices"

// A deliberateDifference permits one effect in the named scenes, and no other.
type deliberateDifference struct {
	effect effect
	reason string
	scenes []string
}

// deliberate is the whole list. sluice may refuse only what would give a wrong
// or ambiguous answer. A listed scene that shows no difference fails too.
var deliberate = []deliberateDifference{
	{fails, "net/http delivers the chunk framing as if it were the body", []string{
		"chunks in HTTP/1.0", "space before the colon of chunked",
	}},
	{fails, "the protocol has no such status, so its meaning would be a guess", []string{
		"signed status", ":status of two digits", ":status of four digits", ":status with a leading zero",
		":status with a sign", ":status 101 before the response",
	}},
	{fails, "the body is not gzip as RFC 1952 defines it, though its label says so", []string{
		"x-gzip on a plain body", "gzip with reserved flags",
	}},
	{fails, "the request contradicts itself, and net/http silently drops a part of it", []string{
		"length with no body", "framing field named as a trailer, with a length",
	}},
	{fails, "net/http sends the request again, though the server may have run it", []string{
		"RST_STREAM for the request, PROTOCOL_ERROR",
	}},
	{fails, "net/http dials again with no pause and no end; sluice has a retry budget", []string{
		"GOAWAY on 100 new connections",
	}},

	{otherBody, "sluice undoes all of the gzip coding, and net/http leaves some", []string{
		"x-gzip", "gzip named and applied twice",
	}},
	{otherBody, "these statuses have no body, so the DATA is dropped", []string{
		"204 with DATA", "304 with DATA",
	}},

	{otherHead, "fields that have no place in HTTP/2, or no valid value, are dropped or tidied", []string{
		"transfer-encoding", "connection fields", "connection: close", "framing fields announced as trailers",
		"content-length twice", "content-length as a list", "content-length fields that differ",
		"content-length that is empty", "content-length of -1", "content-length that is no number",
		"HEAD with a length that is no number", "204 with a late end",
	}},
	{otherHead, "spaces around a value are no part of it", []string{
		"fold of nothing", "spaces around a value",
	}},
}

// findDeliberate returns the entry for a scene, or the zero value.
func findDeliberate(scene string) deliberateDifference {
	for _, d := range deliberate {
		if slices.Contains(d.scenes, scene) {
			return d
		}
	}
	return deliberateDifference{}
}
