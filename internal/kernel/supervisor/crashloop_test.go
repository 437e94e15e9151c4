package supervisor

import (
	"testing"
	"time"
)

func TestOnlyServersThatDoNotLastMakeACrashLoop(t *testing.T) {
	for _, c := range []struct {
		name           string
		served         time.Duration
		killed, giveUp bool
	}{
		{"never served", 0, false, true},
		{"failed after seconds", 30 * time.Second, false, true},
		{"killed at once", time.Millisecond, true, true},
		{"killed each second", time.Second, true, false},
		{"failed after an hour", time.Hour, false, false},
	} {
		var loop crashLoop
		for death := 1; death <= maxCrashes; death++ {
			pause, giveUp := loop.died(c.served, c.killed)
			if want := c.giveUp && death == maxCrashes; giveUp != want || pause > maxPause {
				t.Errorf("%s: death %d gave a pause of %v and giving up %v, want %v", c.name, death, pause, giveUp, want)
			}
		}
	}
}

func TestAServerThatLastsEndsTheCount(t *testing.T) {
	var loop crashLoop
	for range 3 {
		for range maxCrashes - 1 {
			if _, giveUp := loop.died(0, false); giveUp {
				t.Fatal("gave up early")
			}
		}
		loop.died(steadyLife, false)
	}
}
