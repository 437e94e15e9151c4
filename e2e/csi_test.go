package e2e

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cistern-fs/cistern/internal/app/control"
	"github.com/cistern-fs/cistern/internal/csi/identity"
	"github.com/cistern-fs/cistern/internal/csi/volumespec"
	"github.com/cistern-fs/cistern/internal/kernel/mounttable"
	"github.com/cistern-fs/cistern/internal/testing/identitytest"
)

func TestPodsShareTheNodesCacheButNotTheirRights(t *testing.T) {
	p := newPlugin(t)
	model, sample, open := p.bucket.PutSynthetic("weights", 3*mib), p.bucket.PutSynthetic("sample", kib), p.bucket.PutSynthetic("open/model", 2*mib)
	first := p.publish(p.inline("reader", attributes{"pin": "weights", "warm": "sample, open"}))
	first.awaitCached(model, sample, open)
	p.want(first.status().FileCache.PinnedFiles == 1, "the model is not pinned")
	p.unpublish(first)

	p.server.Take()
	again, other := p.publish(p.inline("reader", nil)), p.publish(p.inline("another", nil))
	again.reads(model, sample)
	other.reads(model)
	p.want(p.server.Take().Downloaded <= 1, "more was downloaded than the byte that proves a right")
	p.want(again.status().FileCache.PinnedFiles == 0, "the pin has outlived its volume")

	p.refusesToPublish(p.inline(identitytest.Stranger, nil), "permission")
	p.refusesToPublish(p.inline("reader", attributes{"mountOptions": "anonymous-access"}), "permission")
	p.run(p.command("snapshot create", p.connection(), "gs://data", "gs://data/open/snapshot"))
	for _, own := range []attributes{nil, {"snapshot": "gs://data/open/snapshot"}} {
		lister := p.publish(p.inline(identitytest.Lister, own))
		lister.reads(open)
		lister.list("")
		p.fails(errOf(os.ReadFile(lister.Path(model.Name))), syscall.EACCES)
		p.fails(errOf(os.ReadFile(lister.Path(sample.Name))), syscall.EACCES)
	}
	p.want(p.server.Take().Downloaded < open.Size, "what the lister may read was downloaded again")

	address := control.Address(value(mounttable.Read())[again.Dir].Device)
	intruder := exec.Command("ask-socket", address)
	intruder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWPID}
	p.same("the answer to root in another PID namespace", value(intruder.Output()), nil)
}

func TestVolumeHonoursItsPod(t *testing.T) {
	p := newPlugin(t)
	p.refusesToPublish(p.inline("writer", attributes{"mountOptions": "rights-ttl=100h"}), "rights-ttl")
	p.unpublish(p.publish(p.inline("writer", attributes{"anywhereCacheZones": "*", "mountOptions": "config-file=/absent"})))
	p.want(strings.Contains(p.log(), "anywhereCacheZones") && strings.Contains(p.log(), "config-file"), "what is ignored gave no warning")
	p.refusesToPublish(p.inline("writer", attributes{"warm": "missing"}), "missing")
	p.leftNothing()

	key := attributes{"type": "service_account", "client_email": "robot", "token_uri": "file:///ignored", "private_key": string(pem.EncodeToMemory(
		&pem.Block{Type: "PRIVATE KEY", Bytes: value(x509.MarshalPKCS8PrivateKey(value(rsa.GenerateKey(rand.Reader, 1024))))}))}
	request := p.inline(identitytest.Stranger, nil)
	request.Secrets = attributes{identity.SecretKey: string(value(json.Marshal(key)))}
	request.GetVolumeCapability().GetMount().VolumeMountGroup = "65534"
	writable := p.publish(request)
	p.ok(p.tryPublish(request))
	request.Readonly = true
	p.want(status.Code(p.tryPublish(request)) == codes.AlreadyExists, "other arguments were taken for a repeat")

	request = p.inline("reader", attributes{"mountOptions": "rw,uid=65534"})
	request.Readonly = true
	readOnly := p.publish(request)
	p.user = nobody
	p.shell(`echo written >"$1/f"`, writable.Dir)
	p.stored("f", []byte("written\n"))
	p.refuses(exec.Command("touch", readOnly.Path("g")), "Read-only")
	p.want(p.google.Exchanges("robot") == 1, "the Secret's key was not used")
}

func TestVolumeGetsOnlyItsShare(t *testing.T) {
	p := preparePlugin(t)
	p.start("--volume-pins-mb=4 --volume-spool-mb=4")
	p.bucket.PutSynthetic("hoard", 8*mib)
	model := p.bucket.PutSynthetic("model", 3*mib)
	p.refusesToPublish(p.inline("greedy", attributes{"pin": "hoard"}), "max-pinned-mb")

	staged := attributes{"mountOptions": "enable-streaming-writes=false", "pin": "model"}
	greedy, modest := p.publish(p.inline("greedy", staged)), p.publish(p.inline("modest", staged))
	p.fails(os.WriteFile(greedy.Path("large"), make([]byte, 8*mib), 0o644), syscall.ENOSPC)
	p.ok(os.WriteFile(modest.Path("small"), make([]byte, 2*mib), 0o644))
	modest.reads(model)
}

func TestVolumesOutliveThePluginAndTheirServers(t *testing.T) {
	p := preparePlugin(t)
	p.google.TokenLife = time.Second
	p.start()
	o := p.bucket.PutSynthetic("model", 3*mib)
	request := p.inline("first", nil)
	m := p.publish(request)
	reading, writing, server := m.open("model", os.O_RDONLY), m.create("f", []byte("before ")), m.Server()

	p.kill()
	p.readsAt(reading, 0, o.Range(0, kib))
	newer := p.path("newer")
	must(os.WriteFile(newer, append(value(os.ReadFile(filepath.Join(binDir, "cistern"))), 0), 0o600))
	p.start("--program=" + newer)
	p.eventually("the mount is upgraded", func() bool { return strings.Contains(p.log(), `"upgraded"`) })
	p.want(m.Server() != server, "the old server is still there")
	p.append(writing, []byte("and after"))
	p.ok(writing.Close())
	p.stored("f", []byte("before and after"))

	request.VolumeContext[volumespec.TokensKey] = tokensOf("renewed")
	p.ok(p.tryPublish(request))
	p.eventually("the new token is exchanged", func() bool {
		m.lacks(rand.Text())
		return p.google.Exchanges("renewed") > 0
	})
	p.ok(m.ReplaceServer(syscall.SIGKILL))
	p.readsAt(reading, 2*mib, o.Range(2*mib, kib))

	refused := m.create("contested", []byte("ours"))
	p.bucket.Put("contested", []byte("theirs"))
	p.fails(refused.Close(), syscall.ESTALE)
	p.unpublish(m) // the file that is still open keeps the mount from ending by itself
	p.unpublish(m)
	p.leftNothing()
	p.want(strings.Contains(p.log(), "was not stored in the bucket") && strings.Contains(p.get("/metrics"), "cistern_csi_rescued_files 1"), "the unsent file was not announced")
	p.want(strings.Contains(p.log(), "took the mount over"), "the mount's log was not passed on")
	p.want(!strings.Contains(p.log(), identitytest.Token("first")), "the log holds a token")
}

func TestDeadVolumeIsMountedAgainAndItsPinsDoNotLast(t *testing.T) {
	p := newPlugin(t)
	o := p.bucket.PutSynthetic("model", 2*mib)
	request := p.inline("reader", attributes{"pin": "model"})
	m, beside := p.publish(request), p.publish(p.inline("another", attributes{"pin": "model"}))
	p.unpublish(beside)
	p.want(m.status().FileCache.PinnedFiles == 1, "another volume's end took the pin")
	killAll := func() {
		s := m.status()
		must(syscall.Kill(s.Supervisor.PID, syscall.SIGKILL))
		must(syscall.Kill(s.PID, syscall.SIGKILL))
	}

	killAll()
	request.VolumeContext[volumespec.TokensKey] = tokensOf(identitytest.Stranger)
	p.eventually("a remount fails", func() bool {
		p.ok(p.tryPublish(request))
		return strings.Contains(p.log(), "could not be mounted again")
	})
	p.fails(os.WriteFile(m.Path("checkpoint"), nil, 0o644), syscall.EROFS)
	request.VolumeContext[volumespec.TokensKey] = tokensOf("reader")
	p.ok(p.tryPublish(request))
	m.reads(o)

	m.create("unsent", []byte("changes"))
	killAll()
	p.unpublish(m)
	p.leftNothing()
	p.want(strings.Contains(p.log(), `"object":"unsent"`) && strings.Contains(p.get("/metrics"), "cistern_csi_rescued_files 1"), "the unsent file was not rescued")
	p.want(p.publish(p.inline("reader", nil)).status().FileCache.PinnedFiles == 0, "the dead volume's pin has stayed")
}

func TestDashboardAsksForRealMetrics(t *testing.T) {
	p := preparePlugin(t)
	p.startPubSub()
	p.start("--fleet-cache=https://" + p.server.Host)
	m := p.publish(p.inline("reader", attributes{"fleetCache": "true", "mountOptions": "notifications=" + topic}))
	m.reads(p.bucket.Put("f", []byte("content")))
	m.lacks("absent")
	p.publish(p.inline("reader", attributes{"disableMetrics": "true"}))
	page := p.get("/metrics")
	p.want(strings.Contains(page, `cistern_csi_volume_up{bucket_name="data",namespace_name="default",pod_name="pod1",volume_name="data"} 1`), "no volume is up in\n%s", page)
	p.want(!strings.Contains(page, "pod2") && !strings.Contains(page, "gs://"), "the metrics tell too much:\n%s", page)

	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	p.ok(json.Unmarshal(value(os.ReadFile("../packaging/kubernetes/grafana-dashboard.json")), &dashboard))
	p.want(len(dashboard.Panels) > 0, "the dashboard has no panel")
	language := []string{"sum", "max", "rate", "increase", "by", "histogram_quantile", "instance"} // Prometheus adds the last
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			bare := regexp.MustCompile(`"[^"]*"|\[[^]]*]`).ReplaceAllString(target.Expr, "")
			metric := regexp.MustCompile(`(\w+)\{`).FindStringSubmatch(bare)[1]
			series := regexp.MustCompile(`(?m)^` + metric + `[{ ].*`).FindString(page)
			for _, name := range regexp.MustCompile(`\b[a-z_]\w*`).FindAllString(bare, -1) {
				isReal := name == metric && series != "" || regexp.MustCompile(`[{,]`+name+`=`).MatchString(series)
				p.want(isReal || slices.Contains(language, name), "%s is not a metric or one of its labels, in %s", name, target.Expr)
			}
		}
	}
}

func TestReadOnlyVolumePassesCachedFilesThrough(t *testing.T) {
	needPassthrough(t)
	p := newPlugin(t)
	o, request := p.bucket.PutSynthetic("model", 2*mib), p.inline("reader", nil)
	request.Readonly = true
	m := p.publish(request)
	m.usesReadPath("passthrough")
	m.awaitPassthrough(o)
}
