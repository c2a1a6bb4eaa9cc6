# The root module needs only Go. CONTRIBUTING.md says what the other targets need.
MODULES     := . otelsluice decoders/brotli http3 interop interop/recipes bench
STATICCHECK := honnef.co/go/tools/cmd/staticcheck@v0.8.2
FUZZTIME    ?= 10m

.PHONY: test demo race portable standard http3 lint cross conformance interop bench soak fuzz

test:
	go test ./...
	go test -C otelsluice ./...
	go test -C decoders/brotli ./...
	go test -C http3 ./...

demo:
	@go run ./cmd/sluice-compare

race:
	go test -race ./...
	go test -C otelsluice -race ./...
	go test -C decoders/brotli -race ./...
	go test -C http3 -race ./...

# The socket path of Windows and of wrapped connections, on this system.
portable:
	go test -tags sluice_portable ./...

# The behaviour tests again, through Transport.Standard. The test cache cannot
# tell these runs from the direct ones.
standard:
	SLUICE_TEST_VIA=standard go test -count=1 . ./internal/behaviour/...

# The behaviour tests again, and a short soak, over HTTP/3. The overlay adds QUIC
# to their packages, so that the root module does not depend on it.
ROOT       := github.com/sluice/sluice
OVER_HTTP3 := go test -C http3 -overlay testdata/overlay.json

http3:
	$(OVER_HTTP3) $(ROOT) $(addprefix $(ROOT)/internal/behaviour/,exchange pool standard) -run /h3
	$(OVER_HTTP3) $(ROOT)/internal/soak -run HTTP3

lint:
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt: $$unformatted"; exit 1; }
	set -e; for m in $(MODULES); do (cd $$m; go vet ./...; go run $(STATICCHECK) ./...); done
	go vet -tags sluice_portable ./...
	go run $(STATICCHECK) -tags sluice_portable ./...

cross:
	GOOS=darwin GOARCH=arm64 go vet ./...
	GOOS=windows GOARCH=amd64 go vet ./...
	GOOS=linux GOARCH=386 go vet ./...
	GOOS=darwin GOARCH=arm64 go build -C http3 .
	GOOS=windows GOARCH=amd64 go build -C http3 .
	GOOS=plan9 GOARCH=amd64 go build . ./decoders/zstd
	GOOS=js GOARCH=wasm go build . ./decoders/zstd

conformance:
	go run -C interop ./conformance $(ARGS) ..

interop:
	go test -C interop ./...
	go test -C interop/recipes ./...

bench:
	go run -C bench . $(ARGS)

soak:
	go test ./internal/soak -v -timeout=1h -requests=1000000 -gib=5 -slow-requests=100000 -pause=20s
	$(OVER_HTTP3) $(ROOT)/internal/soak -v -timeout=1h -run HTTP3 -requests=300000

fuzz:
	set -e; for target in h1/FuzzResponse h1/FuzzRequest h2/FuzzReadLoop h2/FuzzHeaderDecoder h2/FuzzHeaderEncoder; do \
		go test ./codec/$${target%/*} -run='^$$' -fuzz="^$${target#*/}$$" -fuzztime=$(FUZZTIME) -fuzzminimizetime=2s; \
	done
