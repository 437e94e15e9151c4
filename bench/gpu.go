package main

import (
	"bytes"
	_ "embed"
	"fmt"
	"os/exec"
)

// torchJobs runs the loads that use PyTorch.
//
//go:embed gpu.py
var torchJobs string

// The names of these loads are the names of jobs in gpu.py.
const (
	torchLoad       load = "load-model"
	torchEpoch      load = "train"
	torchSave       load = "torch-save"
	safetensorsSave load = "safetensors-save"
)

func (l load) usesTorch() bool {
	return l == torchLoad || l == torchEpoch || l == torchSave || l == safetensorsSave
}

// images are raw pixels, so that decoding does not limit an epoch. gpu.py knows their shape.
var images = dataset{samples, 20_000, 3 * 192 * 192}

var gpuScenarios = []scenario{
	{dataset: dataset{shards, 4, 2 << 30}, steps: []step{
		{"Model into the GPU: first load", torchLoad, cold},
		{"Model into the GPU: later load", torchLoad, warm},
	}},
	{dataset: images, steps: []step{
		{"ResNet-50: first epoch", torchEpoch, cold},
		{"ResNet-50: later epoch", torchEpoch, warm},
	}},
	{dataset: images, cisternFlags: []string{"--profile=aiml-training"}, steps: []step{
		{"ResNet-50: first epoch, with the training profile", torchEpoch, cold},
	}},
	{dataset: outputDir, written: 4 << 30, noCache: true, writable: true, steps: []step{
		{"Checkpoint: torch.save", torchSave, cold},
		{"Checkpoint: safetensors", safetensorsSave, cold},
	}},
}

func torchCommand(o options, job string, args ...string) *exec.Cmd {
	return exec.Command(o.python, append([]string{"-c", torchJobs, o.device, job}, args...)...)
}

// describeDevice returns a phrase that names the device and PyTorch's version, or an error that says what is missing.
func describeDevice(o options) (string, error) {
	cmd := torchCommand(o, "describe")
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	out, err := cmd.Output()
	switch {
	case err == nil:
		return string(bytes.TrimSpace(out)), nil
	case complaints.Len() > 0:
		return "", fmt.Errorf("the GPU jobs cannot run: %s", bytes.TrimSpace(complaints.Bytes()))
	}
	return "", fmt.Errorf("the GPU jobs need a Python with PyTorch, which -python names: %w", err)
}
