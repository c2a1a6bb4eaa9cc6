// Package proxy holds black-box tests of signing in to proxies and of passing over those that are down.
package proxy
