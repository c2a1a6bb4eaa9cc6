// Package recipes holds the code of docs/recipes.md, and tests it against local
// servers and mocks. It is a module of its own so that nothing else depends on
// the SDKs.
//
// The tests need Linux and nghttpd (Debian's nghttp2-server). They run in a
// network namespace that has only loopback, so no SDK can reach a real service.
package recipes
