package cli

import (
	"log/slog"
	"slices"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/cistern-fs/cistern/internal/app/config"
	"github.com/cistern-fs/cistern/internal/app/mount"
	"github.com/cistern-fs/cistern/internal/app/version"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

// takeMountFlags lets c take a mount's flags and config file. Its help shows only the flags named.
func takeMountFlags(c *cobra.Command, shown ...string) (load func() (*config.Config, error)) {
	flags := config.NewFlags()
	c.Flags().SortFlags = false
	c.Flags().AddFlagSet(flags.Set())
	flags.Set().VisitAll(func(f *pflag.Flag) { f.Hidden = !slices.Contains(shown, f.Name) })
	return func() (*config.Config, error) {
		cfg, warnings, err := flags.Load()
		for _, text := range warnings {
			warn(c, text)
		}
		return cfg, err
	}
}

// connection is what a command needs to reach buckets by itself. The command closes it.
type connection struct {
	*mount.Storage
	cfg *config.Config
	log *slog.Logger
}

// takeConnectionFlags is takeMountFlags for such a command.
func takeConnectionFlags(c *cobra.Command, alsoShown ...string) (connect func() (*connection, error)) {
	load := takeMountFlags(c, append(alsoShown, "config-file", "key-file", "billing-project", "custom-endpoint", "anonymous-access")...)
	return func() (*connection, error) {
		cfg, err := load()
		if err != nil {
			return nil, err
		}
		log := logging.To(c.ErrOrStderr(), cfg.Log) // --log-file is for the mount's log
		return &connection{Storage: mount.NewStorage(cfg, version.String(), log), cfg: cfg, log: log}, nil
	}
}
