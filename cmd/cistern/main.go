// Command cistern mounts Google Cloud Storage buckets as a file system.
package main

import (
	"os"

	"github.com/cistern-fs/cistern/internal/app/cli"
	"github.com/cistern-fs/cistern/internal/app/mount"
)

func main() { os.Exit(cli.Main(os.Args, mount.Hooks{})) }
