package mount

import (
	"context"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/data/fleet"
)

func (m *Mount) joinFleet(ctx context.Context) error {
	if len(m.cfg.Fleet.URLs) == 0 {
		return nil
	}
	err := m.cfg.CheckTLS()
	if err == nil {
		err = m.connect(ctx)
	}
	if err != nil {
		return err
	}
	m.fleet, err = fleet.New(ctx, fleet.Options{
		URLs: m.cfg.Fleet.URLs, CAFile: m.cfg.Fleet.CAFile, DNSServer: m.cfg.Fleet.DNSServer, Authorize: m.connection.client.Authorize,
		MaxIdleConns: min(m.limits.sockets/2, unlimitedWorkers), Log: m.opts.Log,
	})
	switch {
	case err == nil:
		m.onClose(m.fleet.Close)
	case m.inherited() != nil: // a slow mount is better than a dead one
		m.opts.Log.Error("going on without the fleet cache", "error", err)
	default:
		return err
	}
	return nil
}

func (m *Mount) fleetStatus() *control.FleetStatus {
	if m.fleet == nil {
		return nil
	}
	stats := m.fleet.Stats()
	s := &control.FleetStatus{
		URLs: m.cfg.Fleet.URLs, CAFile: m.cfg.Fleet.CAFile, Nodes: []control.FleetNode{},
		Hits: stats.Hits, Misses: stats.Misses, Bytes: stats.Bytes, BypassedBytes: stats.BypassedBytes,
	}
	for _, n := range stats.Nodes {
		s.Nodes = append(s.Nodes, control.FleetNode{URL: n.URL, Up: n.Err == nil, Error: errorText(n.Err), Hits: n.Hits, Misses: n.Misses})
	}
	return s
}
