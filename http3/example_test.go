package http3_test

import (
	"net/http"

	"github.com/sluice/sluice"
	"github.com/sluice/sluice/http3"
)

func ExampleEnable() {
	t := sluice.New()
	defer t.Close()
	http3.Enable(t, http3.Options{})

	client := &http.Client{Transport: t}
	_ = client // its responses have Proto "HTTP/3.0" once a server has advertised that
}
