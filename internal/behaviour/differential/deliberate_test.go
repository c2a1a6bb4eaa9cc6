package differential_test

// deliberate names every scene in which sluice does not do as net/http does,
// and says why. sluice may refuse only what would give a wrong or ambiguous
// answer. A listed scene that shows no difference fails too.
var deliberate = map[string]string{
	"chunks in HTTP/1.0":                         framingAsBody,
	"space before the colon of chunked":          framingAsBody,
	"signed status":                              noSuchStatus,
	":status of two digits":                      noSuchStatus,
	":status of four digits":                     noSuchStatus,
	":status with a leading zero":                noSuchStatus,
	":status with a sign":                        noSuchStatus,
	"transfer-encoding":                          "the field is dropped: a proxy that copied it would misframe the body",
	"connection fields":                          droppedSince127,
	"connection: close":                          droppedSince127,
	"content-length fields that differ":          droppedSince127,
	"length with no body":                        "net/http sends an empty body in place of the declared one",
	"RST_STREAM for the request, PROTOCOL_ERROR": "net/http sends the request again, though the server may have run it",
}

const (
	droppedSince127 = "the fields are dropped, as they are by Go 1.27"
	framingAsBody   = "net/http delivers the chunk framing as if it were the body"
	noSuchStatus    = "a status is three digits, and anything else would be a guess"
)
