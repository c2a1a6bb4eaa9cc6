module github.com/sluice/sluice/bench

go 1.26.0

require (
	github.com/google/pprof v0.0.0-20261118010117-084b33a85f63
	github.com/sluice/sluice v0.0.0
	github.com/valyala/fasthttp v1.80.0
	golang.org/x/sys v0.50.0
)

require (
	github.com/icholy/digest v1.2.0 // indirect
	github.com/klauspost/compress v1.20.5 // indirect
	github.com/molecule-man/go-brrr v1.3.1 // indirect
	github.com/valyala/bytebufferpool v1.0.0 // indirect
	golang.org/x/net v0.64.0 // indirect
	golang.org/x/text v0.44.0 // indirect
)

replace github.com/sluice/sluice => ../
