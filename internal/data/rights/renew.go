package rights

import (
	"context"
	"errors"
	"hash/maphash"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cistern-fs/cistern/internal/bucket"
)

const (
	// The proofs are looked at roundsPerTTL times in a TTL, and renewed from renewAfterRounds on. The rest is
	// the time for the answer, or for the next server of a mount to take over.
	roundsPerTTL     = 12
	renewAfterRounds = 9
	// firstRoundAfter bounds how long inherited pages go unchecked.
	firstRoundAfter = 10 * time.Second
	// maxRenewals bounds the requests of one round. In further directories the kernel's pages are dropped instead.
	maxRenewals    = 2048
	renewalsAtOnce = 16
	// harmlessFor is how long further refusals cause no check, once one has turned out to be harmless.
	harmlessFor = time.Second
)

// keepRenewing asks in the background, since the kernel serves its pages without a word to the mount.
func (p *Proofs) keepRenewing() {
	round := p.TTL / roundsPerTTL
	for pause := min(round, firstRoundAfter); ; pause = round {
		select {
		case <-p.ctx.Done():
			return
		case <-time.After(pause):
		}
		p.renewAll(func(d *directory) bool { return !p.youngerThan(d, renewAfterRounds*round) })
	}
}

func (p *Proofs) renewAll(due func(*directory) bool) {
	var renewals errgroup.Group
	renewals.SetLimit(renewalsAtOnce)
	started := 0
	p.dirs.Range(func(_, found any) bool {
		d := found.(*directory)
		switch {
		case !due(d) || d.served.Load() == nil:
		case started > 0 && p.outage.Load():
			return false
		case started == maxRenewals:
			p.lapse(d)
		default:
			started++
			renewals.Go(func() error { return p.renew(d) })
		}
		return true
	})
	_ = renewals.Wait() // renew has acted on each
}

// renew asks about the file that d was served for. A refusal shows that a right has been taken away, and not how many others have.
func (p *Proofs) renew(d *directory) error {
	o := d.served.Load()
	if o == nil || p.find(d.path) != d {
		return nil
	}
	err := p.proveDir(p.ctx, *o)
	switch {
	case isRefusal(err):
		p.rememberRefusal(o.Name)
		p.lostAt.Store(p.now())
		p.forgetAll()
	case errors.Is(err, bucket.ErrNotFound):
		p.lapse(d)
	}
	return err
}

// lapse leaves the next check to a reader.
func (p *Proofs) lapse(d *directory) {
	d.provenAt.Store(0)
	d.served.Store(nil)
	p.tell(func(k Kernel) { k.DropDir(d.path) })
}

// Refused follows a 401 or 403 about name. Many are harmless, as a role without the right to list gets one for
// every absent name. So it checks the nearest directory that has been served, and ends all proofs if that is refused too.
func (p *Proofs) Refused(name string) {
	d, cleared := p.nearestServed(name), p.clearedAt.Load()
	if d == nil || cleared != 0 && time.Duration(p.now()-cleared) < harmlessFor {
		return
	}
	select {
	case result := <-p.checks.DoChan("renew "+d.path, func() (any, error) { return nil, p.renew(d) }):
		if result.Err == nil {
			p.clearedAt.Store(p.now())
		}
	case <-time.After(answerTimeout):
	}
}

func (p *Proofs) nearestServed(name string) *directory {
	for dir := dirOf(name); ; dir = dirOf(strings.TrimSuffix(dir, "/")) {
		if d := p.find(dir); d != nil && d.served.Load() != nil {
			return d
		}
		if dir == "" {
			return p.latest.Load()
		}
	}
}

// objectRefused is Refused for a request to read. From then on, no neighbour's proof stands for that object.
func (p *Proofs) objectRefused(name string) {
	p.rememberRefusal(name)
	p.tell(func(k Kernel) { k.DropFile(name) })
	p.Refused(name)
}

func (p *Proofs) rememberRefusal(name string) {
	p.refused.Add(maphash.String(p.seed, name), struct{}{})
	p.anyRefused.Store(true)
}

func (p *Proofs) wasRefused(name string) bool {
	return p.anyRefused.Load() && p.refused.Contains(maphash.String(p.seed, name))
}

// Invalidate ends the proofs for a file or a tree, and returns once those that the kernel's pages depend on have been asked for again.
func (p *Proofs) Invalidate(ctx context.Context, name string) {
	if name != "" { // it may be a file
		p.rememberRefusal(name)
		p.tell(func(k Kernel) { k.DropFile(name) })
	}
	touched := func(d *directory) bool {
		return name == "" || d.path == dirOf(name) || strings.HasPrefix(d.path, name+"/")
	}
	p.dirs.Range(func(_, found any) bool {
		if d := found.(*directory); touched(d) {
			d.provenAt.Store(0)
		}
		return true
	})
	renewed := make(chan struct{})
	go func() {
		defer close(renewed)
		p.renewAll(touched)
	}()
	select {
	case <-renewed:
	case <-time.After(answerTimeout):
	case <-ctx.Done():
	}
}
