package mount

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"github.com/googleapis/gax-go/v2"
)

const portPoll = 50 * time.Millisecond

// serveMetrics opens --prometheus-port.
func (m *Mount) serveMetrics(ctx context.Context) error {
	if s := m.opts.Supervisor; s != nil {
		m.metrics.Counter("cistern_server_restarts_total", "Servers of this mount that have died.", func() float64 { return float64(s.History.Restarts) })
	}
	if m.cfg.Metrics.Port == 0 {
		return nil
	}
	server := &http.Server{Handler: m.metricsHandler(), ReadHeaderTimeout: time.Minute}
	m.closers.add(func() { _ = server.Close() })
	listen := func(ctx context.Context) error {
		l, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(m.cfg.Metrics.Address, strconv.Itoa(m.cfg.Metrics.Port)))
		if err != nil {
			return fmt.Errorf("cannot serve metrics (%w); choose another --prometheus-port", err)
		}
		go func() { _ = server.Serve(l) }()
		return nil
	}
	if !m.takesOver() {
		return listen(ctx)
	}
	go func() { // the last server may still have the port
		for m.ctx.Err() == nil && listen(m.ctx) != nil {
			_ = gax.Sleep(m.ctx, portPoll)
		}
	}()
	return nil
}

func (m *Mount) metricsHandler() http.Handler {
	shown := m.metrics.PublicHandler()
	if m.cfg.Metrics.ShowNames {
		shown = m.metrics.Handler()
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", shown)
	mux.HandleFunc("GET /healthz", m.serveHealth)
	return mux
}

// serveHealth reports no fault in an outage, since a restart would not end it, and would break every open file.
func (m *Mount) serveHealth(w http.ResponseWriter, _ *http.Request) {
	switch phase(m.phase.Load()) {
	case starting:
		http.Error(w, "not mounted yet", http.StatusServiceUnavailable)
	case stopping:
		http.Error(w, "stopping", http.StatusServiceUnavailable)
	default:
		fmt.Fprintln(w, "ok")
	}
}
