package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
)

// echo reports how many paths it was given, and fails for a path that says so.
type echo struct{}

func (echo) Status(_ context.Context, r StatusRequest, report func(Status)) error {
	report(Status{Path: r.Path})
	return nil
}

func (echo) Warm(ctx context.Context, r WarmRequest, report func(Progress)) error {
	report(Progress{Files: int64(len(r.Paths))})
	if slices.Contains(r.Paths, "wait") {
		<-ctx.Done()
		return ctx.Err()
	} else if slices.Contains(r.Paths, "fail") {
		return errors.New("it failed")
	}
	return nil
}

func (echo) Invalidate(context.Context, PathsRequest) error { return nil }

func (echo) Upgrade(context.Context, UpgradeRequest) error { return nil }

func (echo) Unpin(context.Context, PathsRequest, func(Progress)) error { return nil }

func (echo) Pins(context.Context, PathsRequest, func(Pin)) error { return nil }

func (echo) Flush(context.Context, FlushRequest, func(FlushProgress)) error { return nil }

func (echo) Evict(context.Context, PathsRequest, func(Progress)) error { return nil }

func (echo) KeepPins(context.Context, OwnersRequest) error { return nil }

func (echo) Describe() Description { return Description{} }

func (echo) Connected() bool { return true }

// unmounted is a mount whose process is still at work.
type unmounted struct{ echo }

func (unmounted) Connected() bool { return false }

func (unmounted) Status(context.Context, StatusRequest, func(Status)) error {
	return errors.New("the old mount answered")
}

func deviceOf(t *testing.T) string { return t.Name() + strconv.Itoa(os.Getpid()) }

func start(t *testing.T) (*Server, *Client) {
	t.Helper()
	device := deviceOf(t)
	s := Serve(device, echo{}, Options{Log: slog.New(slog.DiscardHandler)})
	t.Cleanup(s.Refuse)
	return s, NewClient(mounttable.Entry{Dir: "/mnt", Device: device})
}

func TestReportsComeBeforeTheError(t *testing.T) {
	_, c := start(t)
	var files int64
	err := c.Warm(t.Context(), WarmRequest{Paths: []string{"a", "fail"}}, func(p Progress) { files = p.Files })
	if files != 2 || err == nil || err.Error() != "it failed" {
		t.Errorf("got %d files and %v", files, err)
	}
}

func TestCommandReachesTheMountThatNowHasTheDevice(t *testing.T) {
	old := Serve(deviceOf(t), unmounted{}, Options{Log: slog.New(slog.DiscardHandler)})
	defer old.Close()
	_, c := start(t)
	if err := c.Status(t.Context(), StatusRequest{}, func(Status) {}); err != nil {
		t.Error(err)
	}
}

func TestMountThatEndsIsNoSuccess(t *testing.T) {
	s, c := start(t)
	err := c.Warm(t.Context(), WarmRequest{Paths: []string{"wait"}}, func(Progress) { s.Close() })
	if err == nil || err.Error() != ErrEnded.Error() {
		t.Errorf("got %v", err)
	}
}

func TestOversizedRequestIsRefusedUnread(t *testing.T) {
	body := strings.NewReader("{}")
	request, reply := httptest.NewRequest(http.MethodPost, "/warm", body), httptest.NewRecorder()
	request.ContentLength = MaxRequestBytes + 1
	handler(echo{}, nil).ServeHTTP(reply, request)
	if !strings.Contains(reply.Body.String(), "larger than 256 MiB") || body.Len() != 2 {
		t.Errorf("got %s", reply.Body)
	}
}

func FuzzRequest(f *testing.F) {
	for _, body := range []string{`{}`, `{"paths":["a",null],"shard":1}`, `{"shards":-1}`, `{"path":"\ud800"}`, `[`, ``} {
		f.Add([]byte(body), uint8(len(body)))
	}
	serve := handler(echo{}, nil)
	f.Fuzz(func(t *testing.T, body []byte, route uint8) {
		ended, end := context.WithCancel(t.Context())
		end()
		reply := httptest.NewRecorder()
		serve.ServeHTTP(reply, httptest.NewRequestWithContext(ended, http.MethodPost, []string{"/status", "/warm", "/invalidate"}[route%3], bytes.NewReader(body)))
		var last line[Progress]
		for lines := json.NewDecoder(reply.Body); !last.Done; {
			if err := lines.Decode(&last); err != nil {
				t.Fatalf("the reply breaks off: %v", err)
			}
		}
		if rest, _ := io.ReadAll(reply.Body); len(rest) > 0 || !json.Valid(body) && last.Error == "" {
			t.Errorf("%q was answered with %+v, then %q", body, last, rest)
		}
	})
}

func TestCommandPassesEveryEarlierMountOfTheDevice(t *testing.T) {
	for range 3 {
		defer Serve(deviceOf(t), unmounted{}, Options{Log: slog.New(slog.DiscardHandler)}).Close()
	}
	_, c := start(t)
	if err := c.Status(t.Context(), StatusRequest{}, func(Status) {}); err != nil {
		t.Error(err)
	}
}

// listenAs gives the socket to another user. Only one thread becomes that user, and only for the call.
func listenAs(t *testing.T, user uintptr, address string) net.Listener {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("acting as another user needs root")
	}
	var l net.Listener
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		_, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, 0, user, 0)
		if errno != 0 {
			result <- errno
			return
		}
		var err error
		l, err = net.Listen("unix", address)
		_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, 0, 0, 0)
		result <- err
	}()
	if err := <-result; err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func TestAnotherUserCannotTakeTheSocket(t *testing.T) {
	mount := mounttable.Entry{Device: deviceOf(t)}
	for _, address := range []string{Address(mount.Device), Address(mount.Device) + "/0"} {
		impostor := &http.Server{Handler: http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Errorf("%s got a request", address) })}
		l := listenAs(t, 4321, address)
		go func() { _ = impostor.Serve(l) }()
	}
	if Listens(mount) {
		t.Error("another user passes for the mount")
	}
	_, c := start(t)
	var path string
	err := c.Status(t.Context(), StatusRequest{Path: "d"}, func(s Status) { path = s.Path })
	if err != nil || path != "d" || !Listens(mount) {
		t.Errorf("got %q and %v", path, err)
	}
}
