package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/pprof"
	"os"
	"runtime"
	"time"

	"github.com/googleapis/gax-go/v2"
)

const (
	// A device number is reused as soon as its mount is gone, and that mount's process may still hold the name.
	bindPause   = 20 * time.Millisecond
	bindTimeout = 5 * time.Second
)

// Server serves one mount's socket.
type Server struct {
	http     *http.Server
	accept   context.Context
	stop     context.CancelFunc
	finished chan struct{}
}

// Options configures a Server.
type Options struct {
	Metrics http.Handler // of /metrics
	// OwnNamespace turns away other PID namespaces. Root in a container that shares the machine's network can reach the socket.
	OwnNamespace bool
	Log          *slog.Logger
}

// Serve listens in the background until Close.
func Serve(device string, service Service, opts Options) *Server {
	s := &Server{finished: make(chan struct{})}
	s.accept, s.stop = context.WithCancel(context.Background())
	mux := handler(service, s.finished)
	if opts.Metrics != nil {
		mux.Handle("GET /metrics", opts.Metrics)
	}
	s.http = &http.Server{
		Handler: mux, ReadHeaderTimeout: time.Minute,
		BaseContext: func(net.Listener) context.Context { return s.accept },
		ErrorLog:    slog.NewLogLogger(opts.Log.Handler(), slog.LevelDebug),
	}
	listening, giveUp := context.WithCancel(s.accept)
	listen := func(address string) error {
		l, err := new(net.ListenConfig).Listen(listening, "unix", address)
		if err != nil {
			return err
		}
		context.AfterFunc(listening, func() { _ = l.Close() })
		go func() {
			defer giveUp()
			_ = s.http.Serve(whileConnected{ownerOnly{l, opts.OwnNamespace}, service})
		}()
		return nil
	}
	if listen(Address(device)) != nil {
		err := listen(newSubstitute(device))
		if err != nil {
			opts.Log.Warn("commands cannot reach this mount until its socket is free", "error", err)
		}
		go listenOnceFree(listening, func() error { return listen(Address(device)) })
	}
	return s
}

// listenOnceFree keeps trying for the usual address, which commands find without a search.
func listenOnceFree(ctx context.Context, listen func() error) {
	for pause, since := bindPause, time.Now(); gax.Sleep(ctx, pause) == nil && listen() != nil; {
		if time.Since(since) > bindTimeout {
			pause = bindTimeout
		}
	}
}

// Refuse frees the socket's name and ends the commands under way.
func (s *Server) Refuse() { s.stop() }

// Close tells those who wait for the mount that it has ended.
func (s *Server) Close() {
	s.stop()
	close(s.finished)
	_ = s.http.Close()
}

// ownerOnly turns other users away before it reads from them, so that they cannot use up its memory or descriptors.
type ownerOnly struct {
	net.Listener
	ownNamespace bool
}

func (l ownerOnly) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		if l.admits(conn) {
			return conn, nil
		}
		_ = conn.Close()
	}
}

func (l ownerOnly) admits(conn net.Conn) bool {
	peer, err := peerOf(conn)
	if err != nil || peer.Uid != 0 && int(peer.Uid) != os.Geteuid() {
		return false
	}
	if !l.ownNamespace {
		return true
	}
	theirs, theirErr := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", peer.Pid))
	ours, ourErr := os.Readlink("/proc/self/ns/pid")
	return theirErr == nil && ourErr == nil && theirs == ours
}

// whileConnected stops listening once the mount is gone, since a caller then wants the next mount of the same device.
type whileConnected struct {
	net.Listener
	service Service
}

func (l whileConnected) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil || l.service.Connected() {
		return conn, err
	}
	return nil, errors.Join(net.ErrClosed, l.Close(), conn.Close())
}

func handler(service Service, finished <-chan struct{}) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("POST /status", streamed(service.Status))
	mux.Handle("POST /warm", streamed(service.Warm))
	mux.Handle("POST /invalidate", withoutReports(service.Invalidate))
	mux.Handle("POST /unpin", streamed(service.Unpin))
	mux.Handle("POST /pins", streamed(service.Pins))
	mux.Handle("POST /keep-pins", withoutReports(service.KeepPins))
	mux.Handle("POST /evict", streamed(service.Evict))
	mux.Handle("POST /flush", streamed(service.Flush))
	mux.Handle("POST /upgrade", withoutReports(service.Upgrade))
	mux.HandleFunc("GET /description", func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(service.Describe())
	})
	mux.HandleFunc("GET /done", func(w http.ResponseWriter, _ *http.Request) {
		_ = http.NewResponseController(w).Flush()
		<-finished
	})
	mux.HandleFunc("GET /debug/pprof/", pprof.Index)
	mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
	mux.HandleFunc("GET /debug/pprof/mutex", func(w http.ResponseWriter, r *http.Request) {
		defer runtime.SetMutexProfileFraction(runtime.SetMutexProfileFraction(1)) // it has a cost, so only while asked for
		pprof.Index(w, r)
	})
	return mux
}

type request interface {
	StatusRequest | WarmRequest | PathsRequest | FlushRequest | OwnersRequest | UpgradeRequest
}

func withoutReports[R request](serve func(context.Context, R) error) http.HandlerFunc {
	return streamed(func(ctx context.Context, r R, _ func(Progress)) error { return serve(ctx, r) })
}

func streamed[R request, T reported](serve func(context.Context, R, func(T)) error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		out, last := json.NewEncoder(w), line[T]{Done: true}
		asked, err := decode[R](w, r)
		if err == nil {
			_ = http.NewResponseController(w).Flush() // a client that has had no answer at all would ask again
			err = serve(r.Context(), asked, func(report T) {
				_ = out.Encode(line[T]{Report: &report})
				_ = http.NewResponseController(w).Flush()
			})
		}
		if errors.Is(err, context.Canceled) {
			err = ErrEnded
		}
		if err != nil {
			last.Error = err.Error()
		}
		_ = out.Encode(last)
	}
}

// decode reads the body to its end, since only then does the server notice a client that leaves.
func decode[R request](w http.ResponseWriter, r *http.Request) (asked R, err error) {
	if r.ContentLength > MaxRequestBytes {
		return asked, errTooLarge
	}
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, MaxRequestBytes))
	if err == nil {
		err = json.Unmarshal(body, &asked)
	}
	if err != nil {
		return asked, fmt.Errorf("the request cannot be read: %w", err)
	}
	return asked, nil
}
