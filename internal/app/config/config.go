// Package config turns flags, a YAML file and fstab options into a Config.
//
// Each option is declared once, in honoured*.go or compat.go. Every value
// is given as text, and the option's one parser reads that text, so it means
// the same wherever it is written. A flag beats the file, the file beats the
// profile, and the profile beats the default.
package config

import (
	"math"
	"regexp"
	"time"

	"github.com/cistern-fs/cistern/internal/kernel/readpath"
	"github.com/cistern-fs/cistern/internal/observe/logging"
)

const (
	// Forever is the lifetime that a TTL of -1 stands for. Compare ages with
	// it; adding it to a time overflows.
	Forever time.Duration = math.MaxInt64
	// Unlimited is the size or count that -1 stands for.
	Unlimited = math.MaxInt64
)

// Config holds the settings of one mount, ready to use: sizes are in bytes
// and paths are absolute.
type Config struct {
	Foreground     bool
	Snapshot       string // a path or an object's URL; "" mounts the bucket as it is
	Offline        bool
	Supervise      bool
	MountID        string
	Tenant         string // "" takes the identity from the credentials
	MinFreePercent int
	RightsTTL      time.Duration
	BufferMemory   int64 // bounds all read and write buffers; 0 leaves the choice to the mount

	Auth       Auth
	Connection Connection
	S3         S3
	Retry      Retry
	Mount      Mount
	FileSystem FileSystem
	Metadata   Metadata
	FileCache  FileCache
	Write      Write
	Log        logging.Options
	Metrics    Metrics
	Export     Export

	Fleet         Fleet
	Notifications Notifications
}

// Auth says where credentials come from. With nothing set, they are the
// application default credentials.
type Auth struct {
	Anonymous  bool
	KeyFile    string
	TokenURL   string
	ReuseToken bool
}

// Connection describes how the store is reached.
type Connection struct {
	Endpoint       string // as given, so possibly without a scheme; "" is the store's own
	BillingProject string
	AppName        string
	Protocol       Protocol
	DirectPathOnly bool
	GRPCConns      int
	LocalAddress   string
	Timeout        time.Duration // 0 is none
	MaxConns       int           // 0 is no limit
	MaxIdleConns   int
	BytesPerSec    float64 // 0 is no limit
	OpsPerSec      float64 // 0 is no limit
}

// S3 holds what only that store needs.
type S3 struct {
	Region, Profile string // "" leaves it to the environment
	Addressing      string
	RequesterPays   bool
	Encryption      string // as S3 spells it; "" is the bucket's default
	KMSKey          string
	ListMetadata    bool
	Unconditional   bool
}

// Retry says how failed and stalled requests are repeated.
type Retry struct {
	Deadline      time.Duration // for a read or a metadata call
	AtMount       bool          // a missing bucket or right is waited for
	MaxAttempts   int           // 0 is no limit
	MaxSleep      time.Duration
	Multiplier    float64
	ReadStall     time.Duration // 0 leaves stalled reads alone
	WriteDeadline time.Duration // for one upload chunk; 0 is none
	WriteStall    time.Duration // 0 leaves stalled uploads alone
}

// Mount holds what the kernel is told.
type Mount struct {
	ReadOnly   bool
	AllowOther bool
	// Options are the remaining -o words, in order. Some, such as noatime,
	// are flags of mount(2) rather than part of its data.
	Options  []string
	ReadPath readpath.Path
	// WritablePassthroughFrom is the least size of a file that a writable mount passes through. It may be Unlimited.
	WritablePassthroughFrom int64
	ListCacheTTL            time.Duration
	SerialDirOps            bool
	DirectReads             bool
	MaxBackground           int   // 0 leaves the choice to the mount
	CongestionThreshold     int   // 0 leaves the choice to the mount
	MaxReadAhead            int64 // 0 leaves the choice to the mount
	KernelParamsFile        string
}

// FileSystem says how objects appear as files.
type FileSystem struct {
	OnlyDir           string // "" or "a/b/"
	UID, GID          uint32
	FileMode, DirMode uint32
	ImplicitDirs      bool
	HNS               bool
	ManagedFolders    bool
	StandardSymlinks  bool
	RenameDirLimit    int
	RemoveHidden      bool // objects whose names cannot be shown go with their directory
	StrongConsistency bool
	PosixMetadata     bool
	Xattrs            bool
}

// Metadata configures the stat, type and negative caches.
type Metadata struct {
	TTL             time.Duration
	NegativeTTL     time.Duration
	StatCacheSize   int64
	TypeCacheSize   int64
	Prefetch        bool
	PrefetchEntries int // may be Unlimited
	PrefetchWorkers int // may be Unlimited
	PrefetchOnMount MountPrefetch
}

// FileCache configures the cache of file contents, and downloads.
type FileCache struct {
	Dir               string // "" when the cache is off, as it is with a MaxSize of 0
	MaxSize           int64
	MaxPinned         int64
	CacheForRangeRead bool
	Include, Exclude  *regexp.Regexp // matched against "bucket/object"; nil when not set
	Eviction          Eviction
	Prefetch          Prefetch
	PrefetchList      string // a path or an object's URL
	LoadAtOpen        LoadAtOpen
	StopLoadAtClose   bool
	ParallelDownloads bool
	DownloadsPerFile  int // 1 without ParallelDownloads; 0 is no limit
	MaxDownloads      int // at least 1; may be Unlimited
	ChunkSize         int64
}

// Fleet names the nodes of a cache that machines share.
type Fleet struct {
	URLs      []string // each with a scheme; none when there is no fleet
	CAFile    string
	DNSServer string // an address without a port; "" is the system's
}

// Notifications says where other clients' changes are announced.
type Notifications struct {
	Name        string // the full name of a Pub/Sub topic or subscription; "" is off
	FallbackTTL time.Duration
}

// Write configures uploads.
type Write struct {
	Streaming       bool
	CreateEmpty     bool
	RapidAppends    bool
	Finalize        bool
	TempDir         string
	SpoolSize       int64         // may be Unlimited
	ParallelUploads int           // 0 is off, and -1 sets no limit
	CommitInterval  time.Duration // 0 is off
	Back            bool
}

// Metrics says where Prometheus metrics are served, and what requests cost.
type Metrics struct {
	Address                  string  // a host, without brackets; "" is every interface
	Port                     int     // 0 is off
	ShowNames                bool    // of directories and commands, on that port
	PriceClassA, PriceClassB float64 // for a thousand
}

// Export says what is sent to OpenTelemetry collectors and to Google Cloud. It converts to telemetry.Export.
type Export struct {
	MetricsInterval                 time.Duration // 0 is off
	MetricsByOTLP, GRPCMetrics      bool
	MetricsEndpoint, MetricsProject string
	MonitoringEndpoint              string
	TraceRatio                      float64 // 0 is off
	TraceExporters                  []string
	TraceProject                    string
	Logs                            bool
	LogsEndpoint, LogsProject       string
}

// Protocol is the way to Cloud Storage.
type Protocol string

// The values of --client-protocol.
const (
	HTTP1 Protocol = "http1"
	HTTP2 Protocol = "http2"
	GRPC  Protocol = "grpc"
)

// MountPrefetch says whether the whole tree is listed when it is mounted.
type MountPrefetch string

// The values of --experimental-metadata-prefetch-on-mount.
const (
	MountPrefetchDisabled MountPrefetch = "disabled"
	MountPrefetchSync     MountPrefetch = "sync"
	MountPrefetchAsync    MountPrefetch = "async"
)

// Eviction is the policy of a full file cache.
type Eviction string

// The values of --file-cache-eviction.
const (
	EvictionLRU   Eviction = "lru"
	EvictionEpoch Eviction = "epoch"
)

// Prefetch says which files are downloaded before they are opened.
type Prefetch string

// The values of --file-cache-prefetch.
const (
	PrefetchSiblings Prefetch = "siblings"
	PrefetchDataset  Prefetch = "dataset"
	PrefetchOff      Prefetch = "off"
)

// LoadAtOpen says when the open of a large file waits for all of it.
type LoadAtOpen string

// The values of --file-cache-load-at-open.
const (
	LoadAtOpenAuto   LoadAtOpen = "auto"
	LoadAtOpenAlways LoadAtOpen = "always"
	LoadAtOpenNever  LoadAtOpen = "never"
)
