package main

import (
	"encoding/binary"
	"encoding/json"
	"regexp"
	"slices"
	"testing"
)

func TestEveryScenarioIsComparedWithGcsfuseAndHasDistinctRows(t *testing.T) {
	seen := map[string]bool{}
	for _, s := range slices.Concat(scenarios, gpuScenarios) {
		if !slices.ContainsFunc(contenders, func(c contender) bool { return c.program == gcsfuse && c.suits(s) && len(c.steps(s)) == len(s.steps) }) {
			t.Errorf("gcsfuse does not run all steps after %q", s.steps[0].name)
		}
		for _, st := range s.steps {
			if seen[fileName(st.name)] {
				t.Errorf("%q would share its profiles with another row", st.name)
			}
			seen[fileName(st.name)] = true
			if loads[st.load] == nil && st.load != python && !st.usesTorch() {
				t.Errorf("%q has no load", st.name)
			}
		}
	}
}

func TestSelectedKeepsTheStepsThatFillTheCaches(t *testing.T) {
	all := []scenario{{steps: []step{{name: "first"}, {name: "later"}, {name: "last"}}}, {steps: []step{{name: "other"}}}}
	got := selected(all, regexp.MustCompile("later"))
	if len(got) != 1 || !slices.Equal(got[0].steps, all[0].steps[:2]) {
		t.Errorf("selected %+v, want the first two steps of the first scenario", got)
	}
}

func TestOnlyCisternGetsItsOwnFlags(t *testing.T) {
	s := scenario{cisternFlags: []string{"--own"}}
	for _, c := range contenders {
		s.network = overHTTP
		if c.program == s3fs || c.program == geesefs {
			s.network = onS3
		}
		args := c.arguments(s, "endpoint", "dir", "cache")
		if slices.Contains(args, "--own") == c.isPeer() || slices.Contains(args, "--supervise") != (c.program == supervised) {
			t.Errorf("%v gets %q", c, args)
		}
	}
}

func TestShardsAreValidSafetensorsAtAnyScale(t *testing.T) {
	for _, scale := range []float64{0.0001, 0.3, 1} {
		s := gpuScenarios[0].scaled(scale)
		head := safetensorsHeader(s.size)
		if len(head) != headerBytes || binary.LittleEndian.Uint64(head) != headerBytes-8 {
			t.Fatalf("the header has %d bytes, and states %d", len(head), binary.LittleEndian.Uint64(head))
		}
		var described map[string]struct {
			Shape   [1]int64
			Offsets [2]int64 `json:"data_offsets"`
		}
		if err := json.Unmarshal(head[8:], &described); err != nil {
			t.Fatal(err)
		}
		var bytes, end int64
		for _, tensor := range described {
			bytes += 4 * tensor.Shape[0]
			end = max(end, tensor.Offsets[1])
		}
		if bytes != end || bytes*int64(s.files) != s.amount(torchLoad) {
			t.Errorf("in a shard of %d bytes, the tensors hold %d bytes and end at %d", s.size, bytes, end)
		}
	}
}
