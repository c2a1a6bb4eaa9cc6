# The root module needs only Go. CONTRIBUTING.md says what the other targets need.
MODULES     := . otelsluice decoders/brotli interop interop/recipes bench
STATICCHECK := honnef.co/go/tools/cmd/staticcheck@v0.8.2
FUZZTIME    ?= 10m

.PHONY: test demo race portable standard lint cross conformance interop bench soak fuzz

test:
	go test ./...
	go test -C otelsluice ./...
	go test -C decoders/brotli ./...

demo:
	@go run ./cmd/sluice-compare

race:
	go test -race ./...
	go test -C otelsluice -race ./...
	go test -C decoders/brotli -race ./...

# The socket path of Windows and of wrapped connections, on this system.
portable:
	go test -tags sluice_portable ./...

# The behaviour tests again, through Transport.Standard. The test cache cannot
# tell these runs from the direct ones.
standard:
	SLUICE_TEST_VIA=standard go test -count=1 . ./internal/behaviour/...

lint:
	@unformatted=$$(gofmt -l .) && test -z "$$unformatted" || { echo "gofmt: $$unformatted"; exit 1; }
	set -e; for m in $(MODULES); do (cd $$m; go vet ./...; go run $(STATICCHECK) ./...); done
	go vet -tags sluice_portable ./...
	go run $(STATICCHECK) -tags sluice_portable ./...

cross:
	GOOS=darwin GOARCH=arm64 go vet ./...
	GOOS=windows GOARCH=amd64 go vet ./...
	GOOS=linux GOARCH=386 go vet ./...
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

fuzz:
	set -e; for target in h1/FuzzResponse h1/FuzzRequest h2/FuzzReadLoop h2/FuzzHeaderDecoder h2/FuzzHeaderEncoder; do \
		go test ./codec/$${target%/*} -run='^$$' -fuzz="^$${target#*/}$$" -fuzztime=$(FUZZTIME) -fuzzminimizetime=2s; \
	done
