// Package volumespec turns what a pod's author has written about a volume into the flags of a mount.
//
// The author is not trusted. The mount runs as root on the node, so every attribute and option must be on a list.
package volumespec

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/app/config"
)

// Keys that kubelet adds to a volume's attributes, over any that the author wrote.
const (
	kubeletPrefix     = "csi.storage.k8s.io/"
	PodKey            = kubeletPrefix + "pod.name"
	NamespaceKey      = kubeletPrefix + "pod.namespace"
	ServiceAccountKey = kubeletPrefix + "serviceAccount.name"
	TokensKey         = kubeletPrefix + "serviceAccount.tokens"
	ephemeralKey      = kubeletPrefix + "ephemeral"
)

// The driver checks every volume in its own process, so these bound what one can cost it.
const (
	maxSettings    = 256 // attributes, and likewise options
	maxOptionBytes = 2048
	maxPaths       = 10000
)

// Request is a volume as kubelet describes it.
type Request struct {
	VolumeID   string
	Attributes map[string]string
	MountFlags []string // a PersistentVolume's mountOptions
	ReadOnly   bool
	Group      string // the pod's fsGroup, or ""
}

// Node is what the driver's operator has chosen for all volumes.
type Node struct {
	Flags         []string // for every mount
	CacheFlags    []string // for those with a file cache
	Fleet         string   // the value of --fleet-cache, or ""
	FleetFlags    []string // for those that use it
	MaxMetadataMB int64    // of each of a mount's stat and type caches
	MemoryMB      int64    // a volume's share; none if it is not positive
}

// Spec is a volume that has been checked.
type Spec struct {
	config.Source
	Flags               []string
	Warnings            []string // of what is ignored or lowered
	Anonymous, ReadOnly bool
	Warm, Pin           []string // from the volume's root
	NoMetrics           bool
	Pool, Provider      string // override those of the node's workload identity
	Role                string // of AWS, in place of the one that the service account names
}

// builder collects a Spec.
type builder struct {
	Spec
	node    Node
	noCache bool
	options int // so far
}

func (b *builder) warn(format string, args ...any) {
	b.Warnings = append(b.Warnings, fmt.Sprintf(format, args...))
}

// Parse fails with an error that names the attribute or option at fault.
func Parse(r Request, node Node) (*Spec, error) {
	if len(r.Attributes) > maxSettings {
		return nil, fmt.Errorf("a volume may have at most %d attributes", maxSettings)
	}
	b := &builder{node: node}
	b.Pool, b.Provider = strings.TrimSpace(r.Attributes["identityPool"]), strings.TrimSpace(r.Attributes["identityProvider"])
	b.Role = strings.TrimSpace(r.Attributes["roleARN"])
	if r.Group != "" { // first, so that an option beats it
		b.Flags = []string{"--gid=" + r.Group, "--file-mode=664", "--dir-mode=775"}
	}
	var err error
	b.Source, err = r.Source()
	for _, name := range slices.Sorted(maps.Keys(r.Attributes)) {
		err = cmp.Or(err, b.addAttribute(name, r.Attributes[name]))
	}
	for _, list := range r.MountFlags {
		err = cmp.Or(err, b.addOptions(list))
	}
	if err != nil {
		return nil, err
	}
	if r.ReadOnly {
		b.Flags = append(b.Flags, "--o=ro")
	}
	return b.finish()
}

// Source returns the bucket and the directory that a volume names, whatever its options are.
func (r Request) Source() (config.Source, error) {
	// What follows a colon only keeps two volumes of one bucket apart.
	rest, onS3 := strings.CutPrefix(r.VolumeID, "s3://")
	name, _, _ := strings.Cut(rest, ":")
	if onS3 {
		name = "s3://" + name
	}
	setting := "the volumeHandle"
	if r.Attributes[ephemeralKey] == "true" {
		name, setting = strings.TrimSpace(r.Attributes["bucketName"]), "the volume attribute bucketName"
	}
	if name == "" {
		return config.Source{}, fmt.Errorf("%s must name a bucket, or be _ for all of them", setting)
	}
	source, err := config.ParseSource(name)
	if err != nil {
		return source, fmt.Errorf("%s: %w", setting, err)
	}
	return source, nil
}

// addFlag checks a value as the mount will.
func (b *builder) addFlag(name, value string) error {
	flag := "--" + name + "=" + value
	_, err := load(append([]string{"--cache-dir=/"}, flag))
	if err == nil {
		b.Flags = append(b.Flags, flag)
	}
	return err
}

func load(flags []string) (*config.Config, error) {
	set := config.NewFlags()
	err := set.Set().Parse(flags)
	if err != nil {
		return nil, err
	}
	cfg, _, err := set.Load()
	return cfg, err
}

func (b *builder) finish() (*Spec, error) {
	b.Flags = append(b.Flags, b.node.Flags...)
	if !b.noCache {
		b.Flags = append(b.Flags, b.node.CacheFlags...)
	}
	cfg, err := load(b.Flags)
	if err != nil {
		return nil, err
	}
	if cfg.FileCache.Dir == "" && len(b.Warm)+len(b.Pin) > 0 {
		return nil, fmt.Errorf("the volume attributes %s and %s need the file cache, which is off", warmAttribute, pinAttribute)
	}
	b.fitMemory(cfg)
	b.Anonymous, b.ReadOnly = cfg.Auth.Anonymous, cfg.Mount.ReadOnly
	return &b.Spec, nil
}
