package e2e

import (
	"bytes"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	csi "github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/cistern-fs/cistern/internal/csi/volumespec"
	"github.com/cistern-fs/cistern/internal/sim/gcssim"
	"github.com/cistern-fs/cistern/internal/testing/mounttest"
	"github.com/cistern-fs/cistern/internal/testing/s3test"
)

var s3Server s3test.Shared

// nameless makes the server look like Amazon's, whose listings have no metadata.
var nameless = s3test.Disguise{Nameless: true}

// s3World is the bucket of a world whose mounts are on S3.
type s3World struct {
	*s3test.Bucket
	proxy *s3test.Proxy
}

func makeS3World(t tester, disguise s3test.Disguise) *world {
	t.Helper()
	needTools(t, s3test.Program())
	server, err := s3Server.Get()
	w := makeWorld(t, false)
	w.ok(err)
	w.s3 = &s3World{Bucket: value(server.NewBucket()), proxy: server.NewProxy()}
	t.Cleanup(w.s3.proxy.Close)
	w.s3.proxy.SetDisguise(disguise)
	w.env = []string{"AWS_ENDPOINT_URL=" + w.s3.proxy.URL}
	return w
}

func newS3World(t *testing.T, disguise s3test.Disguise) *world {
	t.Helper()
	t.Parallel()
	return makeS3World(t, disguise)
}

// exactListings returns the flag, if any, with which a listing shows the stored mtimes.
func (w *world) exactListings() string {
	if w.s3 != nil && s3test.Program() != "minio" {
		return "--s3-list-metadata"
	}
	return ""
}

func (w *world) storedOnS3(name string, want []byte) {
	w.t.Helper()
	got, err := w.s3.Get(name)
	w.ok(err)
	w.same(name+" in the bucket", got, want)
}

func TestS3ListingCostsNoRequestForEachFile(t *testing.T) {
	t.Parallel()
	for name, disguise := range map[string]s3test.Disguise{"as it is": {}, "nameless": nameless} {
		t.Run(name, func(t *testing.T) {
			w := makeS3World(t, disguise)
			first := w.mount(writeBack)
			w.shell(`cd "$1"; mkdir d d/empty; for i in $(seq 50); do echo $i >d/$i; done; ln -s 7 d/link; touch -d @1000000000 d/7`, first.Dir)
			first.flush()
			w.want(w.mount().stat("d/7").ModTime().Unix() == 1e9, "the time is lost")
			m := w.mount()
			w.s3.proxy.Take()
			listing := w.shell(`ls -lR "$1"`, m.Dir)
			sent := w.s3.proxy.Take()
			w.want(sent.Requests() <= 10 && bytes.Contains(listing, []byte("link -> 7")), "%v for:\n%s", sent, listing)
			m.holds("d/link", []byte("7\n"))
		})
	}
}

func TestS3CachesOutliveTheMount(t *testing.T) {
	w := newS3World(t, nameless)
	small, model := noise(1, kib), noise(2, 3*mib)
	w.ok(errors.Join(w.s3.Put("set/small", small), w.s3.Put("set/model.safetensors", model)))
	m := w.mount(w.cached, readOnly)
	w.run(m.command("warm --pin", m.Path("set")))
	w.want(bytes.Contains(w.run(m.command("pins", m.Dir)), []byte(w.source()+"/set/small")), "the pin is not listed by its URL")
	w.want(bytes.Contains(w.run(m.command("status", m.Dir)), []byte(w.source())), "the status does not name the bucket")
	m.unmount()
	w.run(w.command("snapshot create", w.source()+"/set", w.path("snapshot")))
	w.s3.proxy.Take()

	m = w.mount(w.cached, readOnly, supervised)
	m.holds("set/small", small)
	m.killServer()
	m.holds("set/model.safetensors", model)
	if passthroughObstacle() == nil {
		m.usesReadPath("passthrough")
	}
	w.want(w.s3.proxy.Take().Downloaded <= 2, "cached files were downloaded again")
	offline := w.mount(w.cached, "--offline --snapshot", w.path("snapshot"))
	offline.holds("small", small)
	offline.holds("model.safetensors", model)
	w.want(w.s3.proxy.Take().Requests() == 0, "an offline mount has sent a request")
}

func TestS3LargeFileIsSentOnce(t *testing.T) {
	w := newS3World(t, nameless)
	m, data := w.mount("--write-spool-max-size-mb=32 --chunk-transfer-timeout-secs=600"), noise(1, 40*mib)
	file := m.create("model.tmp", data)
	w.ok(os.Rename(m.Path("model.tmp"), m.Path("model")))
	w.fails(os.WriteFile(m.Path("model.tmp"), nil, 0o644), syscall.EBUSY) // The upload still needs that name.
	w.ok(file.Close())
	m.write("model.tmp", nil)
	w.ok(os.Remove(m.Path("model.tmp")))
	reader := m.open("model", os.O_RDONLY)
	w.ok(os.Chtimes(m.Path("model"), time.Time{}, time.Unix(1e9, 0))) // This gives the object another ETag.
	m.readsAt(reader, 39*mib, data[39*mib:])
	w.want(w.s3.proxy.Take().Uploaded < 41*mib, "more was sent than the file")
	w.storedOnS3("model", data)
	w.eventually("the upload's marker is gone", func() bool { return len(value(w.s3.ETags())) == 1 })
}

func TestS3DirectoryDoesNotTakeTheNameThatAnUploadNeeds(t *testing.T) {
	w := newS3World(t, nameless)
	w.ok(errors.Join(w.s3.Put("new/f", []byte("next")), w.s3.Put("latest/", nil)))
	m, data := w.mount("--write-spool-max-size-mb=32"), noise(1, 40*mib)
	file := m.create("latest/f", data)
	w.ok(os.Rename(m.Path("latest"), m.Path("old")))
	w.fails(os.Rename(m.Path("new"), m.Path("latest")), syscall.EBUSY)
	w.ok(os.Rename(m.Path("old"), m.Path("latest")))
	w.ok(os.Rename(m.Path("latest"), m.Path("old")))

	w.ok(file.Close())
	w.ok(os.Rename(m.Path("new"), m.Path("latest")))
	w.storedOnS3("old/f", data)
	w.storedOnS3("latest/f", []byte("next"))
}

func TestS3UploadStartsAgainAfterARaceHasEndedIt(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string]string{"plain": "", "write-back": writeBack} {
		t.Run(name, func(t *testing.T) {
			w := makeS3World(t, nameless)
			m, data := w.mount(flags), noise(1, 65*mib)
			var spent atomic.Value
			w.s3.proxy.SetFaults(func(r gcssim.Request) gcssim.Fault {
				if r.Method != http.MethodPost || !strings.Contains(r.Path, "uploadId=") {
					return gcssim.None
				}
				spent.CompareAndSwap(nil, r.Path)
				if spent.Load() == r.Path {
					return s3test.Raced
				}
				return gcssim.None
			})
			m.write("f", data)
			m.unmount()
			w.want(spent.Load() != nil, "the file was not sent in parts")
			w.storedOnS3("f", data)
		})
	}
}

func TestS3WriteBackVerifiesAndCaches(t *testing.T) {
	w := newS3World(t, s3test.Disguise{})
	files := map[string][]byte{"small": noise(1, kib), "large": noise(2, 3*mib)}
	m := w.mount(writeBack, w.cached)
	for name, data := range files {
		m.write(name, data)
		m.holds(name, data)
	}
	m.flush()
	neighbour := w.mount(readOnly, w.cached)
	neighbour.lists("", "large", "small")
	neighbour.eventually("the stored versions are cached", func() bool { return neighbour.status().CachedBytes == kib+3*mib })
	for name, data := range files {
		neighbour.holds(name, data)
	}
	m.unmount()
	neighbour.unmount()

	var reads atomic.Int64
	w.s3.proxy.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if r.Kind == gcssim.Read && reads.Add(1) == 1 {
			return gcssim.FlipByte
		}
		return gcssim.None
	})
	w.mount(writeBack).holds("small", files["small"])
}

func TestS3LogOutgrowsTheSpoolAfterItsRotation(t *testing.T) {
	w := newS3World(t, nameless)
	m, data := w.mount("--write-spool-max-size-mb=112"), noise(1, 96*mib)
	file := m.create("log", data[:66*mib])
	w.ok(os.Rename(m.Path("log"), m.Path("log.1")))
	m.write("log", []byte("next"))
	w.ok(errOf(file.Write(data[66*mib:])))
	w.ok(file.Close())
	w.storedOnS3("log", []byte("next"))
	w.storedOnS3("log.1", data)
}

func TestS3RenamesADirectoryWithAnotherToolsSymlink(t *testing.T) {
	w := newS3World(t, nameless)
	w.ok(w.s3.PutWith("a/link", []byte("target"), map[string]string{"mode": "41471"}))
	m := w.mount()
	w.ok(os.Rename(m.Path("a"), m.Path("b")))
	w.want(value(os.Readlink(m.Path("b/link"))) == "target" && len(value(w.s3.ETags())) == 1, "the bucket holds %v", value(w.s3.ETags()))
}

func TestS3RenamedDirectoryKeepsItsAttributes(t *testing.T) {
	w := newS3World(t, nameless)
	w.ok(w.s3.PutWith("a/", nil, map[string]string{"mode": "16872", "mtime": "1000000000"}))
	m := w.mount("--posix-metadata")
	w.ok(os.Rename(m.Path("a"), m.Path("b")))
	stored := value(w.s3.Head("b/")).Metadata
	w.want(stored["mode"] == "16872" && stored["mtime"] == "1000000000", "the directory has %v", stored)
}

func TestS3RewriteWithTheSameBytes(t *testing.T) {
	w := newS3World(t, nameless)
	m, data := w.mount(w.cached), noise(1, 2*mib)
	m.write("f", data)
	reader := m.open("f", os.O_RDONLY)
	for _, name := range []string{"f", "g"} {
		m.write(name, data)
		w.ok(os.Rename(m.Path(name), m.Path("f")))
		mounttest.DropPages(m.Path("f"))
		m.readsAt(reader, mib, data[mib:])
		m.holds("f", data)
	}
}

func TestS3ConflictIsRescued(t *testing.T) {
	w := newS3World(t, s3test.Disguise{})
	m := w.mount()
	file := m.create("f", []byte("ours"))
	w.ok(w.s3.Put("f", []byte("theirs")))
	w.fails(file.Close(), syscall.ESTALE)
	w.storedOnS3("f", []byte("theirs"))
	w.want(bytes.Contains(w.run(w.command("rescue list")), []byte(w.source()+"/f")), "the file is not listed by its URL")
	elsewhere := value(s3Server.Get()).NewProxy()
	defer elsewhere.Close()
	w.refuses(w.command("rescue upload --all --overwrite --custom-endpoint="+elsewhere.URL), w.s3.proxy.URL)
	w.run(w.command("rescue upload --all --overwrite"))

	w.storedOnS3("f", []byte("ours"))

	file = m.create("config", []byte("same"))
	w.ok(w.s3.Put("config", []byte("same")))
	w.ok(file.Close())
}

func TestS3QueueIsSentWithoutAMount(t *testing.T) {
	w := newS3World(t, s3test.Disguise{})
	m := w.mount(writeBack)
	w.s3.proxy.SetFaults(func(r gcssim.Request) gcssim.Fault {
		if r.Kind == gcssim.Write {
			return gcssim.Unavailable
		}
		return gcssim.None
	})
	m.write("f", []byte("content"))
	m.kill()
	w.s3.proxy.SetFaults(nil)
	w.run(w.command("rescue upload --all"))
	w.storedOnS3("f", []byte("content"))
}

func TestS3StartNamesWhatCannotWork(t *testing.T) {
	w := newS3World(t, s3test.Disguise{Drop: []string{"If-None-Match"}})
	dir := w.newMountPoint()
	w.refuses(w.command("--foreground", w.source(), dir), "ignores If-None-Match", "-o ro", "--s3-unconditional-writes")
	w.refuses(w.command("--foreground -o ro --fleet-cache=https://localhost:1", w.source(), dir), "--fleet-cache works only with Cloud Storage")
	w.refuses(w.command("--foreground -o ro --notifications=projects/p/topics/topic", w.source(), dir), "--notifications works only with Cloud Storage")
	w.refuses(w.command("--foreground s3://absent", dir), "s3://absent/ does not exist")
	w.refuses(w.command("--foreground --only-dir=a", w.source()+"/b", dir), "--only-dir")
	endpoint := "--custom-endpoint=" + w.s3.proxy.URL
	w.s3.proxy.Take()
	w.refuses(w.command("--foreground --snapshot=gs://data/snapshot", endpoint, w.source(), dir), "cannot be the server of both")
	w.refuses(w.command("snapshot create", endpoint, w.source(), "gs://data/snapshot"), "cannot be the server of both")
	w.want(w.s3.proxy.Take().Requests() == 0, "the server was sent a request")
	m := w.mount(readOnly, "--billing-project=p --client-protocol=grpc")
	w.want(strings.Contains(m.Log(), "mean nothing on S3: --billing-project, --client-protocol"), "the log is %s", m.Log())
	w.want(len(value(w.s3.ETags())) == 0, "the bucket holds %v", value(w.s3.ETags()))

	w.s3.proxy.SetDisguise(s3test.Disguise{})
	w.env = append(w.env, "AWS_SECRET_ACCESS_KEY=wrong")
	w.refuses(w.command("--foreground", w.source(), dir), "permission denied", "AWS_SECRET_ACCESS_KEY")
	w.env = append(w.env, "AWS_SECRET_ACCESS_KEY=", "AWS_ACCESS_KEY_ID=")
	w.refuses(w.command("--foreground", w.source(), dir), "no credentials for S3", "--anonymous-access")
}

func TestS3CredentialsAskNoMetadataServer(t *testing.T) {
	w := newS3World(t, s3test.Disguise{})
	var asked atomic.Int64
	metadata := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { asked.Add(1) }))
	defer metadata.Close()
	w.ok(w.s3.Put("d/f", []byte("content")))
	w.ok(os.WriteFile(w.path("credentials"), []byte("\ufeff[team]\r\naws_access_key_id = "+s3test.KeyID+"\r\naws_secret_access_key = "+s3test.Secret+"\r\n"), 0o600))
	w.env = append(w.env, "AWS_ACCESS_KEY_ID=", "AWS_SECRET_ACCESS_KEY=", "AWS_SHARED_CREDENTIALS_FILE="+w.path("credentials"),
		"AWS_EC2_METADATA_DISABLED=false", "AWS_EC2_METADATA_SERVICE_ENDPOINT="+metadata.URL, "AWS_DEFAULTS_MODE=auto")
	dir := w.newMountPoint()
	helper := w.command(w.source()+"/d", dir, "-o ro,s3_profile=team,cache_dir="+w.path("cache"))
	helper.Args[0] = "mount.cistern"
	t.Cleanup(func() { _ = w.command("unmount", dir).Run() })
	w.run(helper)
	w.same("the file", value(os.ReadFile(dir+"/f")), []byte("content"))

	policy := `{"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*", "Action": ["s3:ListBucket", "s3:GetObject"],
		"Resource": ["arn:aws:s3:::` + w.s3.Name + `", "arn:aws:s3:::` + w.s3.Name + `/*"]}]}`
	w.ok(errOf(w.s3.Client.PutBucketPolicy(t.Context(), &s3.PutBucketPolicyInput{Bucket: &w.s3.Name, Policy: &policy})))
	public := w.mount("--anonymous-access", w.cached)
	public.holds("d/f", []byte("content"))
	w.fails(os.Mkdir(public.Path("new"), 0o755), syscall.EACCES)
	w.want(asked.Load() == 0, "the metadata server was asked")
}

func TestS3SharesABucketWithOtherTools(t *testing.T) {
	w := newS3World(t, s3test.Disguise{})
	needTools(t, "rclone", "s3fs")
	needRoot(t)
	theirs := w.newMountPoint()
	s3fs := exec.Command("s3fs", "-f", w.s3.Name, theirs, "-o", "use_path_request_style,url="+w.s3.proxy.URL)
	p, err := mounttest.Start(s3fs, theirs, w.server.Host)
	w.ok(err)
	defer p.Kill()
	script := `export RCLONE_CONFIG=/dev/null RCLONE_S3_PROVIDER=Other RCLONE_S3_ENV_AUTH=true RCLONE_S3_ENDPOINT=` + w.s3.proxy.URL + `
		make() { mkdir -p "$1/empty"; echo text >"$1/f"; chmod 640 "$1/f"; touch -d @1000000000.5 "$1/f"; ln -s f "$1/link"; }
		check() { test -d "$1/empty"; test "$(readlink "$1/link") $(cat "$1/link") $(stat -c '%a %.1Y' "$1/f")" = "f text 640 1000000000.5"; }
		set -x
		make "$1/ours"; check "$2/ours"
		make "$2/s3fs"; ls -l "$1/s3fs"; check "$1/s3fs"
		rclone copy ":s3:$3/ours/f" "$4"; test "$(stat -c %.1Y "$4/f")" = 1000000000.5
		chmod 600 "$4/f"; rclone copy --metadata "$4/f" ":s3:$3/rclone"; test "$(stat -c '%a %.1Y' "$1/rclone/f")" = "600 1000000000.5"`
	w.shell(script, w.mount("--posix-metadata").Dir, theirs, w.s3.Name, w.path("local"))
}

func TestS3Volumes(t *testing.T) {
	p := preparePlugin(t)
	p.s3 = makeS3World(t, s3test.Disguise{}).s3
	p.ok(p.s3.Put("d/f", []byte("content")))
	sts := httptest.NewServer(s3test.STS(func(token, role string) bool { return token == "pod-token" && role == "arn:aws:iam::1:role/reader" }))
	defer sts.Close()
	p.env = []string{"AWS_ENDPOINT_URL_S3=" + p.s3.proxy.URL, "AWS_ENDPOINT_URL_STS=" + sts.URL} // The node also has keys, which no volume may get.
	p.start()
	volume := func(own attributes) *csi.NodePublishVolumeRequest {
		own["bucketName"], own[volumespec.TokensKey] = p.source()+"/d", `{"pool": {"token": "other"}, "sts.amazonaws.com": {"token": "pod-token"}}`
		return p.inline("reader", own)
	}
	withSecret := volume(attributes{})
	withSecret.Secrets = attributes{"AWS_ACCESS_KEY_ID": s3test.KeyID + "\n", "AWS_SECRET_ACCESS_KEY": s3test.Secret}
	for _, request := range []*csi.NodePublishVolumeRequest{withSecret, volume(attributes{"roleARN": "arn:aws:iam::1:role/reader"})} {
		m := p.publish(request)
		m.holds("f", []byte("content"))
		p.ok(p.tryPublish(request))
		p.unpublish(m)
	}
	p.refusesToPublish(volume(attributes{}), "no identity")
	p.refusesToPublish(volume(attributes{"roleARN": "arn:aws:iam::1:role/another"}), "no credentials")
	p.refusesToPublish(volume(attributes{"mountOptions": "anonymous-access"}), "permission denied")
	p.refusesToPublish(volume(attributes{"snapshot": "gs://data/snapshot"}), "s3:// URL")
	p.leftNothing()
}

func TestS3ManualFromALocalMinIO(t *testing.T) {
	w := newWorld(t)
	needTools(t, "minio", "rclone")
	page, _, _ := strings.Cut(string(value(os.ReadFile("../docs/s3.md"))), "\n## Credentials")
	script := `cd "$1"; export HOME="$1" TMPDIR="$1" MINIO_UPDATE=off MINIO_BROWSER=off
		trap 'cistern unmount mnt 2>/dev/null || :; kill -KILL $! && wait $! || :' EXIT
	`
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(page, -1) {
		script += block[1]
	}
	out := w.shell(strings.ReplaceAll(script, "9000", s3test.FreePort()), w.dir)
	w.want(bytes.Count(out, []byte("hello\n")) == 2, "it printed %s", out)
}
