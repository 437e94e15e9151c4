package volumespec

import (
	"errors"
	"fmt"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
)

const (
	mib           = 1 << 20
	warmAttribute = "warm"
	pinAttribute  = "pin"
)

// attributes holds GKE's, and then Cistern's own.
var attributes = map[string]func(b *builder, value string) error{
	"bucketName":                     ignore, // Parse reads these three
	"identityPool":                   ignore,
	"identityProvider":               ignore,
	"roleARN":                        ignore,
	"mountOptions":                   (*builder).addOptions,
	"fileCacheCapacity":              sized("file-cache-max-size-mb"),
	"metadataStatCacheCapacity":      sized("stat-cache-max-size-mb"),
	"metadataTypeCacheCapacity":      sized("type-cache-max-size-mb"),
	"metadataCacheTTLSeconds":        setsTTL,
	"metadataCacheTtlSeconds":        setsTTL,
	"fileCacheForRangeRead":          sets("file-cache-cache-file-for-range-read"),
	"gcsfuseLoggingSeverity":         sets("log-severity"),
	"gcsfuseMetadataPrefetchOnMount": when(func(b *builder) error { return b.addFlag("experimental-metadata-prefetch-on-mount", "async") }),
	"disableMetrics":                 when(func(b *builder) error { b.NoMetrics = true; return nil }),
	// These tune GKE's sidecar.
	"skipCSIBucketAccessCheck":      ignore,
	"hostNetworkPodKSA":             ignore,
	"sharedMount":                   ignore,
	"multiNICIndex":                 ignore,
	"enableCloudProfilerForSidecar": ignore,

	"snapshot":    sets("snapshot"),
	"fleetCache":  (*builder).useFleet,
	warmAttribute: func(b *builder, value string) (err error) { b.Warm, err = paths(value); return err },
	pinAttribute:  func(b *builder, value string) (err error) { b.Pin, err = paths(value); return err },
}

func (b *builder) addAttribute(name, value string) error {
	if strings.HasPrefix(name, kubeletPrefix) {
		return nil
	}
	add := attributes[name]
	if add == nil {
		return b.skipUnknown(name)
	}
	err := add(b, strings.TrimSpace(value))
	if err != nil {
		return fmt.Errorf("the volume attribute %s: %w", name, err)
	}
	return nil
}

// skipUnknown only warns, as GKE does, unless the name was meant to narrow what the pod sees or may change.
func (b *builder) skipUnknown(name string) error {
	hint := "docs/kubernetes.md lists those that have an effect"
	for known := range attributes {
		if !strings.EqualFold(known, strings.TrimSpace(name)) {
			continue
		}
		hint = "did you mean " + known + "?"
		if known == "mountOptions" || known == "snapshot" {
			return fmt.Errorf("the volume attribute %q is unknown; %s", name, hint)
		}
	}
	b.warn("the volume attribute %.100q is ignored; %s", name, hint)
	return nil
}

func ignore(*builder, string) error { return nil }

func sets(flag string) func(*builder, string) error {
	return func(b *builder, value string) error { return b.addOption(flag, value) }
}

// setsTTL takes any negative number for no limit, as GKE does.
func setsTTL(b *builder, value string) error {
	seconds, err := strconv.ParseInt(value, 10, 64)
	if err == nil && seconds < 0 {
		value = "-1"
	}
	return b.addOption("metadata-cache-ttl-secs", value)
}

// sized takes a Kubernetes quantity, of which a negative one is no limit.
func sized(flag string) func(*builder, string) error {
	return func(b *builder, value string) error {
		magnitude, negative := strings.CutPrefix(value, "-")
		bytes, err := humanize.ParseBytes(magnitude)
		switch {
		case err != nil:
			return fmt.Errorf("%q is not a quantity, such as 512Mi, or -1 for no limit", value)
		case negative || bytes > math.MaxInt64:
			return b.addOption(flag, "-1")
		}
		return b.addOption(flag, strconv.FormatUint((bytes+mib-1)/mib, 10))
	}
}

func when(act func(*builder) error) func(*builder, string) error {
	return func(b *builder, value string) error {
		on, err := strconv.ParseBool(strings.ToLower(value))
		switch {
		case err != nil:
			return fmt.Errorf("%q is not true or false", value)
		case !on:
			return nil
		}
		return act(b)
	}
}

// useFleet allows only the node's own fleet. Any other would be sent tokens, and could put forged bytes in the shared cache.
func (b *builder) useFleet(value string) error {
	on, err := strconv.ParseBool(strings.ToLower(value))
	switch {
	case err == nil && !on:
		return nil
	case b.node.Fleet == "":
		return errors.New("this driver has no fleet cache; its operator gives it one with --fleet-cache")
	case err != nil && value != b.node.Fleet:
		return errors.New(`only the driver's own fleet cache may be used; write "true"`)
	}
	b.Flags = append(append(b.Flags, "--fleet-cache="+b.node.Fleet), b.node.FleetFlags...)
	return nil
}

// paths takes one on each line or, in a single line, several with commas between them.
func paths(value string) (list []string, err error) {
	separators := ","
	if strings.ContainsAny(value, "\r\n") {
		separators = "\r\n"
	}
	for _, p := range strings.FieldsFunc(value, func(r rune) bool { return strings.ContainsRune(separators, r) }) {
		p = strings.TrimSpace(p)
		if slices.Contains(strings.Split(p, "/"), "..") {
			return nil, fmt.Errorf(`write %q from the volume's root, without ".."`, p)
		}
		if p != "" {
			list = append(list, path.Clean("/" + p)[1:])
		}
	}
	if len(list) > maxPaths {
		return nil, fmt.Errorf("it may have at most %d paths; name their directories", maxPaths)
	}
	return list, nil
}
