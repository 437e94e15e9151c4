package volumespec

import (
	"fmt"

	"github.com/cistern-fs/cistern/internal/app/config"
)

// ceiling is the most that a volume may give an option which costs memory.
type ceiling struct {
	flag        string
	asked, most int64
}

// ceilings grow with the share, and those of counts are never below the defaults.
func (n *Node) ceilings(cfg *config.Config) []ceiling {
	memory, usual := n.MemoryMB, config.Default()
	if memory <= 0 {
		memory = config.Unlimited / mib
	}
	cache := func(flag string, bytes int64) ceiling {
		return ceiling{flag, bytes / mib, min(n.MaxMetadataMB, memory/8)}
	}
	count := func(flag string, asked, least int, most int64) ceiling {
		return ceiling{flag, int64(asked), max(int64(least), most)}
	}
	caches := []ceiling{cache("stat-cache-max-size-mb", cfg.Metadata.StatCacheSize), cache("type-cache-max-size-mb", cfg.Metadata.TypeCacheSize)}
	if n.MemoryMB <= 0 {
		return caches
	}
	memory = min(memory, 1<<22) // the options take 32 bits
	return append(caches,
		count("file-cache-max-parallel-downloads", cfg.FileCache.MaxDownloads, usual.FileCache.MaxDownloads, memory/4),
		count("metadata-prefetch-max-workers", cfg.Metadata.PrefetchWorkers, usual.Metadata.PrefetchWorkers, memory/32),
		count("metadata-prefetch-entries-limit", cfg.Metadata.PrefetchEntries, usual.Metadata.PrefetchEntries, memory*64),
		count("rename-dir-limit", cfg.FileSystem.RenameDirLimit, usual.FileSystem.RenameDirLimit, memory*256),
		count("experimental-grpc-conn-pool-size", cfg.Connection.GRPCConns, usual.Connection.GRPCConns, memory/32),
	)
}

// fitMemory lowers options and does not refuse them, since manifests for GKE often ask for no limit.
func (b *builder) fitMemory(cfg *config.Config) {
	for _, c := range b.node.ceilings(cfg) {
		if c.asked > c.most {
			b.Flags = append(b.Flags, fmt.Sprintf("--%s=%d", c.flag, c.most))
			b.warn("%s is lowered to %d, to fit the volume's share of memory", c.flag, c.most)
		}
	}
}
