package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"cloud.google.com/go/pubsub/v2/apiv1/pubsubpb"
	"cloud.google.com/go/pubsub/v2/pstest"

	"github.com/cistern-fs/cistern/internal/meta/events"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
)

const (
	topic    = "projects/p/topics/changes"
	notified = everyCache + " --implicit-dirs --notifications=" + topic
)

// pubSub is a server behind a link that can be cut.
type pubSub struct {
	*world
	fake *pstest.Server

	mu    sync.Mutex
	isCut bool
	conns []net.Conn
}

func (w *world) startPubSub() *pubSub {
	p := &pubSub{world: w, fake: pstest.NewServer()}
	value(p.fake.GServer.CreateTopic(context.Background(), &pubsubpb.Topic{Name: topic}))
	l := value(net.Listen("tcp", "127.0.0.1:0"))
	w.t.Cleanup(func() {
		_ = l.Close()
		_ = p.fake.Close()
	})
	w.env = append(w.env, events.EmulatorVariable+"="+l.Addr().String())
	go func() {
		for {
			conn, err := l.Accept()
			if err != nil {
				return
			}
			p.relay(conn)
		}
	}()
	return p
}

func (p *pubSub) relay(client net.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	server, err := net.Dial("tcp", p.fake.Addr)
	if err != nil {
		return
	}
	p.conns = append(p.conns, client, server)
	if p.isCut {
		_ = client.Close()
	}
	for to, from := range map[net.Conn]net.Conn{client: server, server: client} {
		go func() {
			_, _ = io.Copy(to, from)
			_ = to.Close()
		}()
	}
}

func (p *pubSub) setCut(cut bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.isCut = cut
	for _, conn := range p.conns {
		_ = conn.Close()
	}
}

func (p *pubSub) announce(event string, o *gcssim.Object) {
	p.fake.Publish(topic, nil, map[string]string{"eventType": event, "bucketId": "data", "objectId": o.Name, "objectGeneration": fmt.Sprint(o.Generation)})
}

func (p *pubSub) subscriptions() []*pubsubpb.Subscription {
	return value(p.fake.GServer.ListSubscriptions(context.Background(), &pubsubpb.ListSubscriptionsRequest{Project: "projects/p"})).GetSubscriptions()
}

func (m *mounted) comesToHold(o *gcssim.Object) {
	m.t.Helper()
	m.eventually(o.Name+" shows", func() bool {
		data, _ := os.ReadFile(m.Path(o.Name))
		return string(data) == string(o.Bytes())
	})
}

func (m *mounted) comesToList(dir string, want ...string) {
	m.t.Helper()
	m.eventually(fmt.Sprintf("%q lists %q", dir, want), func() bool { return slices.Equal(m.list(dir), want) })
}

func TestNotifiedChangesShowThroughEveryCache(t *testing.T) {
	w := newWorld(t)
	p := w.startPubSub()
	first := w.bucket.Put("d/f", []byte("first"))
	mounts := []*mounted{w.mount(notified, w.cached), w.mount(notified, w.cached, readOnly, "--kernel-read-path=no-open")}
	for _, m := range mounts {
		m.reads(first)
		m.lists("", "d")
		m.lists("d", "f")
		for range 2 { // a writable mount lets the kernel keep only the second answer
			m.lacks("d/g")
			m.lacks("new")
		}
	}
	w.want(len(p.subscriptions()) == 2 && p.subscriptions()[0].GetExpirationPolicy().GetTtl().AsDuration() == 24*time.Hour, "the subscriptions are %v", p.subscriptions())

	second, beside, deep := w.bucket.Put("d/f", []byte("the second")), w.bucket.Put("d/g", []byte("g")), w.bucket.Put("new/deep/h", []byte("h"))
	p.fake.Publish(topic, []byte("not a notification"), map[string]string{"bucketId": "data"})
	for _, o := range []*gcssim.Object{second, beside, deep, second, first} {
		p.announce("OBJECT_FINALIZE", o)
	}
	p.announce("OBJECT_DELETE", first)
	for _, m := range mounts {
		m.comesToList("", "d", "new")
		m.comesToList("d", "f", "g")
		for _, o := range []*gcssim.Object{second, beside, deep} {
			m.comesToHold(o)
		}
	}

	w.bucket.Delete(deep.Name)
	p.announce("OBJECT_DELETE", deep)
	p.announce("OBJECT_METADATA_UPDATE", w.bucket.Edit("d/f", func(o *gcssim.Object) { o.Metadata["gcsfuse_mtime"] = "2001-02-03T00:00:00Z" }))
	for _, m := range mounts {
		m.eventually("the time changes", func() bool { return m.stat("d/f").ModTime().UTC().Year() == 2001 })
		m.eventually("the directory is gone", func() bool {
			_, err := os.Stat(m.Path("new"))
			return os.IsNotExist(err)
		})
		m.comesToList("", "d")
		w.want(m.status().Notifications.Malformed == 1, "the status is %+v", m.status().Notifications)
		m.unmount()
	}
	w.want(len(p.subscriptions()) == 0, "the mounts left %v", p.subscriptions())
}

func TestLostNotificationsBringAShortTTL(t *testing.T) {
	w := newWorld(t)
	p := w.startPubSub()
	w.refuses(w.command(w.connection(), "--notifications=projects/p/topics/misspelt data", w.newMountPoint()), "misspelt", "--notifications")
	m := w.mount(notified, w.cached, "--supervise --notifications-fallback-ttl-secs=0")
	m.reads(w.bucket.Put("f", []byte("first")))
	m.lists("", "f")

	p.setCut(true)
	w.eventually("the loss is noticed", func() bool { return !m.status().Notifications.Live })
	w.want(strings.Contains(string(w.run(w.command("status", m.Dir))), "notifications are lost"), "status does not say so")
	m.comesToHold(w.bucket.Put("f", []byte("second")))
	m.comesToHold(w.bucket.Put("f", []byte("third")))
	w.bucket.Put("g", nil)
	m.comesToList("", "f", "g")

	p.setCut(false)
	w.eventually("the stream is back", func() bool { return m.status().Notifications.Live })
	w.eventually("metadata is kept again", func() bool {
		w.server.Take()
		m.stat("f")
		return w.server.Take().Requests() == 0
	})
	unannounced := w.bucket.Put("f", []byte("written while no server listened"))
	w.ok(m.ReplaceServer(syscall.SIGKILL))
	m.comesToHold(unannounced)
}
