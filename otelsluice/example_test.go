package otelsluice_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprometheus "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/otelsluice"
)

// This example serves a transport's metrics to Prometheus, and then scrapes
// them through that same transport.
func Example_prometheus() {
	registry := prometheus.NewRegistry()
	exporter, err := otelprometheus.New(otelprometheus.WithRegisterer(registry), otelprometheus.WithoutScopeInfo())
	if err != nil {
		log.Fatal(err)
	}
	provider := sdkmetric.NewMeterProvider(sdkmetric.WithReader(exporter))
	defer provider.Shutdown(context.Background())

	transport := sluice.New()
	defer transport.Close()
	stop, err := otelsluice.Instrument(transport, otelsluice.WithMeterProvider(provider))
	if err != nil {
		log.Fatal(err)
	}
	defer stop()

	metrics := httptest.NewServer(promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	defer metrics.Close()

	res, err := (&http.Client{Transport: transport}).Get(metrics.URL)
	if err != nil {
		log.Fatal(err)
	}
	defer res.Body.Close()
	page, err := io.ReadAll(res.Body)
	if err != nil {
		log.Fatal(err)
	}
	printSeries(string(page), res.Request.URL)

	// Output:
	// http_client_active_requests{server_address="127.0.0.1",server_port="PORT"} 1
	// http_client_open_connections{http_connection_state="active",network_protocol_version="1.1",server_address="127.0.0.1",server_port="PORT"} 1
	// http_client_open_connections{http_connection_state="idle",network_protocol_version="1.1",server_address="127.0.0.1",server_port="PORT"} 0
	// sluice_dials_total 1
}

// printSeries prints some series of a metrics page, without the server's port,
// which differs from run to run.
func printSeries(page string, server *url.URL) {
	for line := range strings.Lines(page) {
		if strings.HasPrefix(line, "http_client_") || strings.HasPrefix(line, "sluice_dials_") {
			fmt.Print(strings.ReplaceAll(line, server.Port(), "PORT"))
		}
	}
}
