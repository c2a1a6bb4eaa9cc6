module github.com/sluice/sluice

go 1.26.0

require (
	github.com/google/go-cmp v0.7.0
	github.com/icholy/digest v1.2.0
	github.com/klauspost/compress v1.20.5
	go.uber.org/goleak v1.3.0
	golang.org/x/net v0.64.0
	pgregory.net/rapid v1.3.0
)

require golang.org/x/text v0.44.0
