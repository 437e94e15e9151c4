package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/cistern-fs/cistern/internal/bucket/endpoint"
)

func fleetOptions(d *draft) []option {
	return []option{
		{
			flag: "fleet-cache", key: "fleet-cache.nodes", own: true,
			value: into(&d.Fleet.URLs, nodeURLs),
			help:  "Read through these nginx nodes. A DNS name stands for a node at each of its addresses. Without a scheme it is `https://`, or `http://` for anonymous access.",
		},
		{
			flag: "fleet-cache-ca-file", key: "fleet-cache.ca-file", own: true,
			value: into(&d.Fleet.CAFile, localPath), shown: "the system's",
			help: "Authority that signed the nodes' certificates, in PEM form.",
		},
		{
			flag: "fleet-cache-dns-server", key: "fleet-cache.dns-server", own: true,
			value: into(&d.Fleet.DNSServer, host), shown: "the system's",
			help: "Address of the DNS server that knows the nodes' names.",
		},
		{
			flag: "notifications", key: "notifications.topic", own: true,
			value: into(&d.Notifications.Name, pubSubName),
			help:  "Learn of other clients' changes from `projects/PROJECT/topics/TOPIC`, or from `projects/PROJECT/subscriptions/NAME` if only this mount uses it.",
		},
		{
			flag: "notifications-fallback-ttl-secs", key: "notifications.fallback-ttl-secs", def: "5", own: true,
			value: into(&d.Notifications.FallbackTTL, seconds),
			help:  "Longest TTL of any metadata while notifications are not arriving.",
		},
	}
}

var nodeURLs = parser[[]string]{kindList, func(s string) (urls []string, err error) {
	for _, word := range strings.FieldsFunc(fold(s), func(r rune) bool { return r == ',' || unicode.IsSpace(r) }) {
		word = strings.TrimSuffix(word, "/")
		u, err := endpoint.Parse(word, "https")
		if err != nil || u.User != nil || u.RequestURI() != "/" || u.Fragment != "" {
			return nil, errors.New("use URLs without paths, such as https://cache-1:8443,https://cache-2:8443, or one DNS name")
		}
		urls = append(urls, word)
	}
	slices.Sort(urls)
	return slices.Compact(urls), nil
}}

var pubSubPattern = regexp.MustCompile(`^projects/[\w.:-]+/(topics|subscriptions)/[\w.~+%-]+$`)

var pubSubName = parser[string]{"string", func(s string) (string, error) {
	// This is how the description of a bucket's notifications writes it.
	s = strings.TrimPrefix(strings.TrimSpace(s), "//pubsub.googleapis.com/")
	if s != "" && !pubSubPattern.MatchString(s) {
		return "", errors.New("write it in full, as projects/PROJECT/topics/TOPIC")
	}
	return s, nil
}}

func (l *loader) resolveFleet() {
	if l.Offline {
		l.Fleet.URLs = nil
	}
	if l.Snapshot != "" { // nothing in it changes
		l.Notifications.Name = ""
	}
	scheme := "https://"
	if l.Auth.Anonymous {
		scheme = "http://"
	}
	for i, node := range l.Fleet.URLs {
		if !strings.Contains(node, "://") {
			l.Fleet.URLs[i] = scheme + node
		}
	}
}

// CheckTLS refuses nodes that would be sent a token in the clear.
func (c *Config) CheckTLS() error {
	for _, address := range c.Fleet.URLs {
		if strings.HasPrefix(address, "http:") && !c.Auth.Anonymous {
			return fmt.Errorf("--fleet-cache names %s, and tokens travel only over TLS; use https://, or --anonymous-access for a public bucket", address)
		}
	}
	return nil
}
