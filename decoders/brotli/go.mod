module github.com/sluice/sluice/decoders/brotli

go 1.26.0

require (
	github.com/andybalholm/brotli v1.3.0
	github.com/sluice/sluice v0.1.0
	go.uber.org/goleak v1.3.0
)

require (
	github.com/google/go-cmp v0.7.0 // indirect
	github.com/icholy/digest v1.2.0 // indirect
	github.com/klauspost/compress v1.20.5 // indirect
	golang.org/x/net v0.64.0 // indirect
	golang.org/x/text v0.44.0 // indirect
)

replace github.com/sluice/sluice => ../../
