package csi

import (
	"os"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

func packaged(t *testing.T, file string) string {
	t.Helper()
	text, err := os.ReadFile("../../packaging/" + file)
	must(t, err)
	return string(text)
}

func number(t *testing.T, text, pattern string) int {
	t.Helper()
	found := regexp.MustCompile(pattern).FindStringSubmatch(text)
	if found == nil {
		t.Fatalf("nothing matches %s", pattern)
	}
	n, err := strconv.Atoi(found[1])
	must(t, err)
	return n
}

func defaultOf(flag string) string { return NewCommand().Flags().Lookup(flag).DefValue }

func TestDriverLeavesGKEsPortFree(t *testing.T) {
	manifest, port := packaged(t, "kubernetes/driver/daemonset.yaml"), number(t, defaultOf("http-address"), `:(\d+)`)
	if port == 9920 || number(t, manifest, `containerPort: (\d+)`) != port || number(t, manifest, `io/port: "(\d+)`) != port {
		t.Errorf("the driver listens on %d, with\n%s", port, manifest)
	}
}

func TestManifestsFitADefaultNode(t *testing.T) {
	fleet := packaged(t, "kubernetes/fleet/nodes.yaml")
	disk, cache := number(t, fleet, `ephemeral-storage: (\d+)Gi`), number(t, fleet, `--max-size-mb=(\d+)`)
	if disk > 44/2 || cache >= disk<<10 || number(t, fleet, `cpu: (\d+)m`) > 940/2 {
		t.Errorf("a fleet pod takes more than half of a node, or than it asks for:\n%s", fleet)
	}
	if !strings.Contains(packaged(t, "kubernetes/local-ssd/kustomization.yaml"), "hostPath: {path: /mnt/stateful_partition/kube-ephemeral-ssd,") {
		t.Error("the local SSD is not where GKE has it")
	}
	if free := number(t, defaultOf("min-free-percent"), `(\d+)`); free <= 10 {
		t.Errorf("kubelet evicts pods before a disk is down to %d%%", free)
	}
}
