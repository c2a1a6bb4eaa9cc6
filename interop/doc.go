// Package interop tests sluice against real servers and proxies, and under
// the libraries that programs put on top of a transport. It has only tests.
//
// They need Linux and these Debian packages, and start each program on
// loopback from a temporary configuration:
//
//	apt-get install nginx-light apache2 haproxy h2o nghttp2-server tinyproxy microsocks squid
//
// To add a server, describe it in servers_test.go and put the template of its
// configuration in testdata. Every scenario that its features allow then runs
// against it.
package interop
