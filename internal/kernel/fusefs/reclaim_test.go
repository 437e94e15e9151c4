package fusefs

import (
	"syscall"
	"testing"
)

func TestNoOpenNeedsAFixedKernelOrProtection(t *testing.T) {
	for release, fixed := range map[string]bool{
		"5.15.0-130-generic": false, "6.6.119+": false, "6.6.120+": true, "6.8.0-51-generic": false, "6.12.63": false, "6.12.64-1-lts": true,
		"6.17.9": false, "6.18.2": false, "6.18.3": true, "6.19-rc1": true, "7.3.0": true, "": false,
	} {
		asked := false
		hazard := avoidReclaimDeadlock(release, func() error {
			asked = true
			return syscall.EPERM
		})
		if asked == fixed || (hazard == "") != fixed {
			t.Errorf("%q: asked for protection: %v; hazard: %q", release, asked, hazard)
		}
		if hazard = avoidReclaimDeadlock(release, func() error { return nil }); hazard != "" {
			t.Errorf("%q: although protected: %s", release, hazard)
		}
	}
}
