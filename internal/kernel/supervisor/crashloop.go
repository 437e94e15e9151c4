package supervisor

import "time"

const (
	maxCrashes = 10
	// A server that fails by itself within steadyLife of its start counts towards a crash loop. One that
	// is killed has more likely met a user, or another process's want of memory, and counts only within killedLife.
	steadyLife = time.Minute
	killedLife = 250 * time.Millisecond

	firstPause = 10 * time.Millisecond
	maxPause   = time.Second
)

// crashLoop counts the servers in a row that have not lasted.
type crashLoop struct{ crashes int }

// died takes for how long a server served, and returns the pause before the next, unless it is time to give up.
func (l *crashLoop) died(served time.Duration, killed bool) (pause time.Duration, giveUp bool) {
	if served >= steadyLife || killed && served >= killedLife {
		l.crashes = 0
		return 0, false
	}
	l.crashes++
	return min(firstPause<<(l.crashes-1), maxPause), l.crashes >= maxCrashes
}
