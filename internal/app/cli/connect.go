package cli

import (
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

type connector func() (storage *mount.Storage, cfg *config.Config, done func(), err error)

// takeConnectionFlags is takeMountFlags for a command that reaches buckets by itself.
func takeConnectionFlags(c *cobra.Command, alsoShown ...string) connector {
	load := takeMountFlags(c, append(alsoShown, "config-file", "key-file", "billing-project", "custom-endpoint", "anonymous-access")...)
	return func() (*mount.Storage, *config.Config, func(), error) {
		cfg, err := load()
		if err != nil {
			return nil, nil, nil, err
		}
		logOptions := logging.Options(cfg.Log)
		logOptions.File = "" // that is the mount's
		log, logFile, err := logging.New(logOptions, c.ErrOrStderr())
		if err != nil {
			return nil, nil, nil, err
		}
		storage := mount.NewStorage(cfg, version.String(), log)
		return storage, cfg, func() {
			storage.Close()
			_ = logFile.Close()
		}, nil
	}
}
