package main

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// decodeText converts a file that has a byte-order mark to UTF-8 without one.
func decodeText(data []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), data) // bad input becomes U+FFFD
	return text
}

// textLines returns a text file's lines without the space around them.
func textLines(data []byte) []string {
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(decodeText(data)))
	lines := strings.Split(text, "\n")
	for i := range lines {
		lines[i] = strings.TrimSpace(lines[i])
	}
	return lines
}

func (o *options) addHeader(arg string) error {
	name, isFile := strings.CutPrefix(arg, "@")
	if !isFile {
		return o.addField(arg)
	}
	data, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	for i, line := range textLines(data) {
		if line == "" || line[0] == '#' {
			continue
		}
		if err := o.addField(line); err != nil {
			return fmt.Errorf("%s, line %d: %w", name, i+1, err)
		}
	}
	return nil
}

// addField adds "Name: value". Its errors leave out the value, which may be secret.
func (o *options) addField(line string) error {
	name, value, found := strings.Cut(line, ":")
	name, value = strings.TrimSpace(name), strings.TrimSpace(value)
	switch {
	case !found:
		return errors.New(`want "Name: value" or @FILE, found no colon`)
	case !httpguts.ValidHeaderFieldName(name):
		return fmt.Errorf("%q is not a header name", name)
	case !httpguts.ValidHeaderFieldValue(value):
		return fmt.Errorf("the value of %s has a control character", name)
	}
	o.header.Add(name, value)
	return nil
}

func (o *options) setBody(arg string) (err error) {
	if o.body != nil {
		return errors.New("only one body can be sent")
	}
	if name, isFile := strings.CutPrefix(arg, "@"); isFile {
		o.body, err = os.ReadFile(name)
		return err
	}
	o.body = []byte(arg)
	return nil
}

// labelJSONBody gives a JSON body its Content-Type and the encoding that
// RFC 8259 requires. Any other body is sent byte for byte.
func (o *options) labelJSONBody(notes io.Writer) {
	text, declared := decodeText(o.body), strings.ToLower(o.header.Get("Content-Type"))
	if !json.Valid(text) || declared != "" && (!strings.Contains(declared, "json") || strings.Contains(declared, "utf-16")) {
		return
	}
	if declared == "" {
		o.header.Set("Content-Type", "application/json")
	}
	if !bytes.Equal(text, o.body) {
		fmt.Fprintln(notes, "The JSON body has a byte-order mark; sending it as UTF-8 without one.")
		o.body = text
	}
}

func (o *options) setRoots(name string) error {
	data, err := os.ReadFile(name)
	if err != nil {
		return err
	}
	if o.tls == nil {
		o.tls = &tls.Config{RootCAs: x509.NewCertPool()}
	}
	if cert, err := x509.ParseCertificate(data); err == nil {
		o.tls.RootCAs.AddCert(cert)
	} else if !o.tls.RootCAs.AppendCertsFromPEM([]byte(strings.Join(textLines(data), "\n"))) {
		return fmt.Errorf("%s holds no certificate; want PEM (-----BEGIN CERTIFICATE-----) or DER", name)
	}
	return nil
}
