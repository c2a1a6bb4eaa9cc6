package testkit

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"

	"golang.org/x/net/dns/dnsmessage"
)

// ResolverOf returns a net.Resolver that gives ips for every name, from a server in memory.
func ResolverOf(ips ...string) *net.Resolver {
	return &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		client, server := net.Pipe()
		go answerDNS(server, ips)
		return client, nil
	}}
}

func answerDNS(c net.Conn, ips []string) {
	defer c.Close()
	var length uint16
	binary.Read(c, binary.BigEndian, &length)
	query := make([]byte, length)
	io.ReadFull(c, query)
	var message dnsmessage.Message
	if message.Unpack(query) != nil {
		return
	}
	message.Response = true
	message.Authoritative = true
	if question := message.Questions[0]; question.Type == dnsmessage.TypeA {
		for _, ip := range ips {
			message.Answers = append(message.Answers, dnsmessage.Resource{
				Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class},
				Body:   &dnsmessage.AResource{A: netip.MustParseAddr(ip).As4()},
			})
		}
	}
	answer := Must(message.Pack())
	c.Write(append(binary.BigEndian.AppendUint16(nil, uint16(len(answer))), answer...))
}
