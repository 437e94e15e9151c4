package fleet

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/cistern-fs/cistern/internal/bucket"
)

// Witness is an object whose readers may, by the operator's word, read everything in and below its directory.
type Witness struct{ Bucket, Name string }

// witnessRule has paths that are escaped as mounts escape them.
type witnessRule struct{ Prefix, Path string }

// witnessRules puts longer prefixes first, because nginx takes the first that matches.
func (c NodeConfig) witnessRules() ([]witnessRule, error) {
	if len(c.Witnesses) > 0 && !c.AccessChecks {
		return nil, errors.New("--witness is a kind of access check; leave it out, or --no-access-checks")
	}
	rules := map[string]witnessRule{}
	for _, w := range c.Witnesses {
		if !slices.Contains(c.Buckets, w.Bucket) {
			return nil, fmt.Errorf("--witness names an object in %s; add --bucket=%[1]s", w.Bucket)
		}
		dir, _ := path.Split(w.Name)
		prefix := escapedPath(w.Bucket, dir)
		if _, taken := rules[prefix]; taken {
			return nil, fmt.Errorf("--witness is given twice for %q; keep one", bucket.URL(w.Bucket, dir))
		}
		// nginx would take a dollar sign for the start of a variable.
		rules[prefix] = witnessRule{Prefix: prefix, Path: strings.ReplaceAll(escapedPath(w.Bucket, w.Name), "$", "%24")}
	}
	return slices.SortedFunc(maps.Values(rules), func(a, b witnessRule) int { return cmp.Compare(b.Prefix, a.Prefix) }), nil
}
