package config

const (
	profileTraining      = "aiml-training"
	profileServing       = "aiml-serving"
	profileCheckpointing = "aiml-checkpointing"
)

// preset is a value that a profile gives to a flag.
type preset struct{ flag, text string }

// everyProfile holds the presets that the profiles share.
var everyProfile = []preset{
	{"implicit-dirs", "true"},
	{"metadata-cache-ttl-secs", "-1"},
	{"metadata-cache-negative-ttl-secs", "0"},
	{"stat-cache-max-size-mb", "-1"},
}

// profiles holds what each profile adds to everyProfile.
var profiles = map[string][]preset{
	profileTraining: {
		{"file-cache-prefetch", "dataset"},
	},
	profileServing: {
		{"file-cache-cache-file-for-range-read", "true"},
		{"kernel-list-cache-ttl-secs", "-1"},
		{"file-cache-load-at-open", "always"},
	},
	profileCheckpointing: {
		{"file-cache-cache-file-for-range-read", "true"},
		{"rename-dir-limit", "200000"},
		{"write-parallel-uploads", "8"},
	},
}
