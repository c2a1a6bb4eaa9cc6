module github.com/sluice/sluice/http3

go 1.26.0

require (
	github.com/google/go-cmp v0.7.0
	github.com/quic-go/qpack v0.6.0
	github.com/quic-go/quic-go v0.66.0
	github.com/sluice/sluice v0.1.0
	go.uber.org/goleak v1.3.0
	golang.org/x/net v0.64.0
	golang.org/x/sys v0.50.0
)

require (
	github.com/icholy/digest v1.2.0 // indirect
	github.com/klauspost/compress v1.20.5 // indirect
	golang.org/x/crypto v0.60.0 // indirect
	golang.org/x/text v0.44.0 // indirect
)

replace github.com/sluice/sluice => ../
