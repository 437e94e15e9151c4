// Command cistern-csi is the Kubernetes node plugin. docs/kubernetes.md describes it.
package main

import (
	"os"

	"github.com/cistern-fs/cistern/internal/csi"
)

func main() { os.Exit(csi.Main(os.Args)) }
