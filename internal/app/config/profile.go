package config

import (
	"regexp"
	"slices"
)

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
		// Machines overwrite checkpoints under the same names, and load each other's at once.
		{"metadata-cache-ttl-secs", "0"},
		{"file-cache-cache-file-for-range-read", "true"},
		{"rename-dir-limit", "200000"},
	},
}

// largeMachines are the types with several GPUs or TPUs that gcsfuse gives other defaults.
var largeMachines = regexp.MustCompile(`^(a2-megagpu-16g|a2-ultragpu-8g|a3-(edge|high|mega|ultra)gpu-8g|a4-highgpu-8g(-lowmem|-nolssd)?|` +
	`a4x-highgpu-4g(-nolssd)?|a4x-maxgpu-4g-metal|ct5lp?-hightpu-8t|(ct5p-hightpu-4t|ct6e-standard-[48]t|tpu7x-(standard|ultranet)-4t)(-tpu)?)$`)

var largeMachine = []preset{
	{"metadata-cache-ttl-secs", "-1"},
	{"metadata-cache-negative-ttl-secs", "0"},
	{"stat-cache-max-size-mb", "1024"},
}

// presetsFor returns presets of which later ones win.
func presetsFor(machineType, profile string) (presets []preset) {
	if largeMachines.MatchString(fold(machineType)) {
		presets = largeMachine
	}
	if profile != "" {
		presets = slices.Concat(presets, everyProfile, profiles[profile])
	}
	return presets
}
