package codec

// A Phase is a part of a request's life, as an error names it.
type Phase string

// The root package documents these.
const (
	PhaseQueue   Phase = "queue"
	PhaseDNS     Phase = "dns"
	PhaseConnect Phase = "connect"
	PhaseProxy   Phase = "proxy"
	PhaseTLS     Phase = "tls"
	PhaseWrite   Phase = "write"
	PhaseWait    Phase = "wait"
	PhaseBody    Phase = "body"
)
