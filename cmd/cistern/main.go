// Command cistern mounts Google Cloud Storage buckets as a file system.
package main

import (
	"os"

	"github.com/cistern-fs/cistern/internal/cli"
	"github.com/cistern-fs/cistern/internal/mount"
)

func main() { os.Exit(cli.Main(os.Args, mount.Hooks{})) }
