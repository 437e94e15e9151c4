package config

const (
	directPathOnly      = "direct-path-only"
	directPathPreferred = "direct-path-with-fallback"
	maxGRPCConns        = 1024
)

func authOptions(d *draft) []option {
	return []option{
		{
			flag: "key-file", key: "gcs-auth.key-file", everyday: true,
			value: into(&d.Auth.KeyFile, localPath),
			help:  "JSON key to use in place of application default credentials.",
		},
		{
			flag: "anonymous-access", key: "gcs-auth.anonymous-access", def: "false", everyday: true,
			value: into(&d.Auth.Anonymous, boolean),
			help:  "Send no credentials, as for a public bucket.",
		},
		{
			flag: "token-url", key: "gcs-auth.token-url",
			value: into(&d.Auth.TokenURL, tokenURL),
			help:  "Get access tokens from this URL when there is no key file.",
		},
		{
			flag: "reuse-token-from-url", key: "gcs-auth.reuse-token-from-url", def: "true",
			value: into(&d.Auth.ReuseToken, boolean),
			help:  "Keep a token from `--token-url` until it expires.",
		},
	}
}

func connectionOptions(d *draft) []option {
	return []option{
		{
			flag: "custom-endpoint", key: "gcs-connection.custom-endpoint",
			value: into(&d.Connection.Endpoint, address),
			help:  "Use this server in place of Google's or Amazon's. `HOST:PORT` means TLS, except for anonymous access over gRPC.",
		},
		{
			flag: "billing-project", key: "gcs-connection.billing-project",
			value: into(&d.Connection.BillingProject, label),
			help:  "Project that pays for requests to a Requester Pays bucket.",
		},
		{
			flag: "app-name", key: "app-name",
			value: into(&d.Connection.AppName, label),
			help:  "Name to add to the User-Agent header.",
		},
		{
			flag: "client-protocol", key: "gcs-connection.client-protocol", def: "http1",
			value: into(&d.Connection.Protocol, protocol),
			help:  "`http1`, `http2` or `grpc`; `httpmtls` is refused. Writes to a zonal bucket always use gRPC.",
		},
		{
			flag: "grpc-path-strategy", key: "gcs-connection.grpc-path-strategy", def: directPathPreferred,
			value: into(&d.pathStrategy, oneOf(directPathOnly, directPathPreferred)),
			help:  "With `direct-path-only`, a gRPC mount does not start without DirectPath, and never takes another route.",
		},
		{
			flag: "experimental-grpc-conn-pool-size", key: "gcs-connection.grpc-conn-pool-size", def: "4",
			value: into(&d.Connection.GRPCConns, count(0, maxGRPCConns)),
			help:  "gRPC connections to start with. Each carries 100 calls at once, and more are added when all are busy.",
		},
		{
			flag: "experimental-local-socket-address", key: "gcs-connection.experimental-local-socket-address",
			value: into(&d.Connection.LocalAddress, host),
			help:  "Local address to connect from, on a machine with several interfaces.",
		},
		{
			flag: "http-client-timeout", key: "gcs-connection.http-client-timeout", def: "0s",
			value: into(&d.Connection.Timeout, duration),
			help:  "Time limit for one HTTP request; 0 is none.",
		},
		{
			flag: "max-conns-per-host", key: "gcs-connection.max-conns-per-host", def: "0",
			value: into(&d.Connection.MaxConns, anyCount()),
			help:  "Most connections to the server; 0 is no limit.",
		},
		{
			flag: "max-idle-conns-per-host", key: "gcs-connection.max-idle-conns-per-host", def: "256",
			value: into(&d.Connection.MaxIdleConns, anyCount()),
			help:  "Most idle connections kept for reuse.",
		},
		{
			flag: "limit-bytes-per-sec", key: "gcs-connection.limit-bytes-per-sec", def: "-1",
			value: into(&d.Connection.BytesPerSec, rate),
			help:  "Most bytes downloaded a second; -1 is no limit.",
		},
		{
			flag: "limit-ops-per-sec", key: "gcs-connection.limit-ops-per-sec", def: "-1",
			value: into(&d.Connection.OpsPerSec, rate),
			help:  "Most requests a second, not counting retries; -1 is no limit.",
		},
	}
}

func retryOptions(d *draft) []option {
	return []option{
		{
			flag: "retry-deadline", key: "gcs-retries.deadline", def: "60s", own: true,
			value: into(&d.Retry.Deadline, positiveDuration),
			help:  "How long a read or a metadata call keeps trying in an outage.",
		},
		{
			flag: "max-retry-attempts", key: "gcs-retries.max-retry-attempts", def: "0",
			value: into(&d.Retry.MaxAttempts, anyCount()),
			help:  "Most attempts at one request, the first included; 0 leaves it to the deadline.",
		},
		{
			flag: "enable-mount-retries", key: "gcs-retries.enable-mount-retries", def: "false",
			value: into(&d.Retry.AtMount, boolean),
			help:  "Have a new mount wait for a bucket that is missing, denied or out of reach, for `--max-retry-attempts` or until it is stopped.",
		},
		{
			flag: "max-retry-sleep", key: "gcs-retries.max-retry-sleep", def: "30s",
			value: into(&d.Retry.MaxSleep, duration),
			help:  "Longest pause between attempts.",
		},
		{
			flag: "retry-multiplier", key: "gcs-retries.multiplier", def: "2",
			value: into(&d.Retry.Multiplier, multiplier),
			help:  "Factor by which the pause grows.",
		},
		{
			flag: "enable-read-stall-retry", key: "gcs-retries.read-stall.enable", def: "true",
			value: into(&d.retryStalls, boolean),
			help:  "Repeat a read that has stalled.",
		},
		{
			flag: "read-stall-min-req-timeout", key: "gcs-retries.read-stall.min-req-timeout", def: "3s",
			value: into(&d.Retry.ReadStall, duration),
			help:  "How long a read may make no progress before it counts as stalled.",
		},
		{
			flag: "chunk-retry-deadline-secs", key: "gcs-retries.chunk-retry-deadline-secs", def: "120",
			value: into(&d.Retry.WriteDeadline, seconds),
			help:  "How long one chunk of an upload keeps trying; 0 is no limit.",
		},
		{
			flag: "chunk-transfer-timeout-secs", key: "gcs-retries.chunk-transfer-timeout-secs", def: "10",
			value: into(&d.Retry.WriteStall, seconds),
			help:  "How long one chunk of an upload may stall before it is sent again; 0 is no limit.",
		},
	}
}
