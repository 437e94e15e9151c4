package control

// Status is what `cistern status --json` prints. Counts start when the mount's server does.
type Status struct {
	Version       string            `json:"version"`
	PID           int               `json:"pid"`
	Bucket        string            `json:"bucket"`
	MountPoint    string            `json:"mount_point"`
	ReadOnly      bool              `json:"read_only"`
	Supervisor    *SupervisorStatus `json:"supervisor,omitempty"`
	Snapshot      *SnapshotStatus   `json:"snapshot,omitempty"`
	UptimeSeconds float64           `json:"uptime_seconds"`

	Path        string `json:"path"`
	Files       int64  `json:"files"`
	Bytes       int64  `json:"bytes"`
	CachedBytes int64  `json:"cached_bytes"`
	// Complete is false if the tree was not listed, so that it may hold more.
	Complete bool `json:"complete"`

	ReadPath       string `json:"read_path"`
	ReadPathReason string `json:"read_path_reason"`

	FileCache     FileCacheStatus     `json:"file_cache"`
	Metadata      MetadataStatus      `json:"metadata_cache"`
	Fleet         *FleetStatus        `json:"fleet_cache,omitempty"`
	Notifications *NotificationStatus `json:"notifications,omitempty"`
	WriteBack     *WriteBackStatus    `json:"write_back,omitempty"`
	Waits         WaitStatus          `json:"waits"`
	Billing       BillingStatus       `json:"billing"`

	Requests            int64 `json:"requests"`
	RequestsSaved       int64 `json:"requests_saved"`
	DownloadedBytes     int64 `json:"downloaded_bytes"`
	PrefetchedBytes     int64 `json:"prefetched_bytes"`
	PrefetchUsedBytes   int64 `json:"prefetch_used_bytes"`
	PrefetchUnusedBytes int64 `json:"prefetch_unused_bytes"`
	UncommittedFiles    int   `json:"uncommitted_files"`
	SpoolBytes          int64 `json:"spool_bytes"`

	Advice []string `json:"advice"`
}

// SupervisorStatus is there for a mount that was made with --supervise.
type SupervisorStatus struct {
	PID      int `json:"pid"`
	Restarts int `json:"restarts"`
	// UpgradeError says why the last upgrade was undone.
	UpgradeError string `json:"upgrade_error,omitempty"`
}

// FileCacheStatus has no Dir if the file cache is off.
type FileCacheStatus struct {
	Dir            string `json:"dir"`
	UsedBytes      int64  `json:"used_bytes"`
	LimitBytes     int64  `json:"limit_bytes"`
	Hits           int64  `json:"hits"`
	Misses         int64  `json:"misses"`
	HitBytes       int64  `json:"hit_bytes"`
	Evictions      int64  `json:"evictions"`
	EvictedBytes   int64  `json:"evicted_bytes"`
	DamagedEntries int64  `json:"damaged_entries"`
	PinnedFiles    int64  `json:"pinned_files"`
	PinnedBytes    int64  `json:"pinned_bytes"`
	// Disk is "working", or else says why the disk is being left out.
	Disk string `json:"disk"`
}

// MetadataStatus covers the stat and type caches.
type MetadataStatus struct {
	UsedBytes int64 `json:"used_bytes"`
	Hits      int64 `json:"hits"`
	Misses    int64 `json:"misses"`
	Evictions int64 `json:"evictions"`
}

// SnapshotStatus is there for a mount that was made with --snapshot.
type SnapshotStatus struct {
	File    string `json:"file"`
	ID      string `json:"id"`
	Created string `json:"created"`
	Offline bool   `json:"offline"`
}

// FleetStatus is there for a mount that was made with --fleet-cache. It counts this mount's requests.
type FleetStatus struct {
	URLs          []string    `json:"urls"`
	CAFile        string      `json:"ca_file,omitempty"`
	Hits          int64       `json:"hits"`
	Misses        int64       `json:"misses"`
	Bytes         int64       `json:"bytes"`
	BypassedBytes int64       `json:"bypassed_bytes"`
	Nodes         []FleetNode `json:"nodes"`
}

// FleetNode has an Error that says why it is being left out, unless it is Up.
type FleetNode struct {
	URL    string `json:"url"`
	Up     bool   `json:"up"`
	Error  string `json:"error,omitempty"`
	Hits   int64  `json:"hits"`
	Misses int64  `json:"misses"`
}

// NodesOut counts the nodes that are not up.
func (s *FleetStatus) NodesOut() (out int64) {
	for _, n := range s.Nodes {
		if !n.Up {
			out++
		}
	}
	return out
}

// NotificationStatus is there for a mount that was made with --notifications. Unless it is Live, the fallback TTL holds.
type NotificationStatus struct {
	Subscription       string  `json:"subscription"`
	Live               bool    `json:"live"`
	Error              string  `json:"error,omitempty"`
	FallbackTTLSeconds float64 `json:"fallback_ttl_seconds"`
	Messages           int64   `json:"messages"`
	Malformed          int64   `json:"malformed"`
}

// WriteBackStatus is there for a mount that was made with --write-back.
type WriteBackStatus struct {
	Changes       int     `json:"changes"` // that the bucket lacks
	Bytes         int64   `json:"bytes"`
	OldestSeconds float64 `json:"oldest_seconds"`
	Held          int     `json:"held"` // changes that wait behind a failure

	Stored int64 `json:"stored"`
	Folded int64 `json:"folded"` // into later ones, so that they were never sent
	Failed int64 `json:"failed"`
	// Failures are those that no flush has given up or reported yet.
	Failures []WriteFailure `json:"failures"`
}

// WriteFailure is a change that could not be stored.
type WriteFailure struct {
	Object string `json:"object"`
	Change string `json:"change"`
	Reason string `json:"reason"`
	Kept   string `json:"kept,omitempty"` // the path of its rescued content
	Holds  bool   `json:"holds"`          // later changes wait for it
}

// WaitStatus gives the seconds during which at least one caller was waiting, and who waited most in about the last minute.
type WaitStatus struct {
	Seconds          float64         `json:"seconds"`
	BucketSeconds    float64         `json:"bucket_seconds"`
	CacheDiskSeconds float64         `json:"cache_disk_seconds"`
	UploadSeconds    float64         `json:"upload_seconds"`
	Processes        []ProcessWait   `json:"processes"`
	Directories      []DirectoryWait `json:"directories"`
}

// ProcessWait sums the waits of a process's threads. PID 0 stands for all that the mount cannot see.
type ProcessWait struct {
	PID     uint32  `json:"pid"`
	Command string  `json:"command"`
	Seconds float64 `json:"seconds"`
}

// DirectoryWait sums the waits for a directory and the files in it.
type DirectoryWait struct {
	URL     string  `json:"url"`
	Seconds float64 `json:"seconds"`
}

// BillingStatus counts requests by how they are billed. Cost is at the mount's --price options.
type BillingStatus struct {
	ClassA int64   `json:"class_a"`
	ClassB int64   `json:"class_b"`
	Free   int64   `json:"free"`
	Cost   float64 `json:"cost"`
}
